"""Plots of a run's metrics and of its clients' data."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from fedexp.experiment.storage.atomic_files import replace_file
from fedexp.experiment.storage.results import MODEL_INDEPENDENT_PREFIXES, Metrics


def plot_curves(path: Path, history: Mapping[int, Metrics]) -> None:
    """Writes a PNG with a panel for each score in `history`, such as loss, and a line per prefix.

    The x axis is the round or, if the run has one, the simulated clock.
    """
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for step, metrics in history.items():
        for name, value in metrics.items():
            if not name.startswith(MODEL_INDEPENDENT_PREFIXES):
                panels.setdefault(name.rpartition("/")[2], {}).setdefault(name, {})[step] = value
    clock = {step: metrics.get("time/simulated_s") for step, metrics in history.items()}
    is_timed = any(clock.values())
    if not panels:
        return
    column_count = min(len(panels), 3)
    row_count = -(-len(panels) // column_count)
    figure = Figure(figsize=(5 * column_count, 3.6 * row_count))
    # Margins are fixed, since fitting them would take longer than a small run's rounds.
    left, bottom = 0.18 / column_count, 0.15 / row_count
    figure.subplots_adjust(left, bottom, 1 - left / 6, 1 - bottom / 3, wspace=0.26, hspace=0.25)
    for index, (score_name, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, index, ylabel=score_name)
        axes.set_xlabel("simulated seconds" if is_timed else "round")
        for name, points in lines.items():
            marker = "." if len(points) < 30 else None
            times = [clock[step] or 0.0 if is_timed else step for step in points]
            axes.plot(times, list(points.values()), marker=marker, label=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=not is_timed))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    save_with_plain_text(figure, path)


def plot_clients(path: Path, report: Mapping[str, Any]) -> None:
    """Writes a PNG of all clients' sizes, and the label shares of those that `report` lists."""
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    size_axes, label_axes = figure.subplots(1, 2, width_ratios=[1, 2])
    sizes, counts = np.array(report["sizes"]).T
    size_axes.stairs(sizes, np.append(0, np.cumsum(counts)), fill=True)
    size_axes.set(title="Training rows", xlabel="clients, from the largest", ylabel="rows")
    size_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    clients, names = report["clients"], report["label_groups"]
    labels = np.array([client["labels"] for client in clients], float)
    shares = labels / np.maximum(labels.sum(axis=1, keepdims=True), 1)
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    bottoms = np.cumsum(shares, axis=1) - shares
    bars = [
        label_axes.bar(range(len(clients)), shares[:, i], bottom=bottoms[:, i], color=colours(i))
        for i in range(len(names))
    ]
    label_axes.set_xticks(
        range(len(clients)),
        [client["id"][:24] for client in clients],
        rotation=90,
        fontsize="small",
    )
    label_axes.set(title="Labels by client", ylabel="share of training rows", ylim=(0, 1))
    figure.legend(bars[::-1], [name[:24] for name in names[::-1]], loc="outside right center")
    save_with_plain_text(figure, path)


def save_with_plain_text(figure: Figure, path: Path) -> None:
    """Saves `figure` as PNG, without parsing `$` as math or warning about missing glyphs."""
    for text in figure.findobj(Text):
        if "$" in text.get_text() and "\\mathdefault" not in text.get_text():
            text.set_parse_math(False)
    with warnings.catch_warnings(), replace_file(path) as file:
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, format="png", dpi=110, pil_kwargs={"compress_level": 2})
