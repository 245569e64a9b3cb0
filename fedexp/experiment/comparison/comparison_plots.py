"""Plots the first metric of a comparison: over the course of training, and by setting."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedexp.experiment.artifacts.plots import save_with_plain_text
from fedexp.experiment.comparison.summary_table import ComparisonRow, ComparisonTable, parse_float
from fedexp.experiment.storage.results import EPSILON
from fedexp.experiment.storage.run_directory import History, collect_metric_names

_AXIS_METRIC_BY_LABEL = {
    "round": None,
    "megabytes sent, up and down": "bytes/up",
    "simulated seconds": "time/simulated_s",
}
_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10
_MAX_LINES = len(_LINE_STYLES) * _COLOR_COUNT
_MAX_LABEL_LENGTH = 60
_MIN_LOG_SCALE_RATIO = 20
_NOISE_SETTINGS = ("epsilon", "noise_multiplier")

_Series = dict[str, list[tuple[Any, Any, float]]]  # each label's (x, mean, standard deviation)


def plot_mean_curves(path: Path, table: ComparisonTable) -> None:
    """Plots each row's mean over seeds, in a band of one standard deviation.

    There is one panel for each x-axis that the runs logged: rounds, bytes and simulated time.
    """
    metric, rows = table.metrics[0], [row for row in table.rows if row.histories][:_MAX_LINES]
    logged_names = collect_metric_names(*(row.histories[0] for row in rows))
    panels = {
        label: name
        for label, name in _AXIS_METRIC_BY_LABEL.items()
        if name is None or name in logged_names
    }
    figure = Figure(figsize=(4.6 * len(panels) + 3, max(4, 0.24 * len(rows))), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (label, axis_metric) in zip(all_axes, panels.items(), strict=True):
        for row_index, row in enumerate(rows):
            _draw_row_curve(axes, row, row_index, metric, axis_metric)
        axes.set_xlabel(label)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(metric)
    if table.settings:
        handles, labels = figure.axes[0].get_legend_handles_labels()
        title = ", ".join(table.settings)
        figure.legend(handles, labels, title=title, loc="outside right upper", fontsize="small")
    marker_note = ["Each marker is one run's selected round."] if table.is_best else []
    _add_notes(figure, [*marker_note, *table.notes])
    save_with_plain_text(figure, path)


def plot_outcomes(path: Path, table: ComparisonTable) -> None:
    """Plots each row's value against epsilon, if the noise varies, or else against one setting.

    Each combination of the other settings is a series.
    """
    rows = [row for row in table.rows if row.summaries[0].mean is not None]
    epsilons = [
        row.summaries[table.metrics.index(EPSILON)].mean for row in rows if EPSILON in table.metrics
    ]
    is_private = bool(epsilons) and all(e is not None and np.isfinite(e) for e in epsilons)
    noise_indices = [i for i, name in enumerate(table.settings) if name.endswith(_NOISE_SETTINGS)]
    x_is_epsilon = is_private and bool(noise_indices)
    x_index = noise_indices[0] if x_is_epsilon else _find_axis_setting(table)
    series: _Series = {}
    for row_index, row in enumerate(rows):
        x = epsilons[row_index] if x_is_epsilon else row.settings[x_index]
        label = ", ".join(value for i, value in enumerate(row.settings) if i != x_index and value)
        mean, deviation = row.summaries[0]
        series.setdefault(label, []).append((x, mean, deviation or 0))
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    x_label = "epsilon" if x_is_epsilon else table.settings[x_index]
    _draw_series(figure.add_subplot(ylabel=table.metrics[0], xlabel=x_label), series)
    if len(series) > 1:
        title = ", ".join(name for i, name in enumerate(table.settings) if i != x_index)
        figure.legend(title=title, loc="outside right upper", fontsize="small")
    _add_notes(figure, table.notes)
    save_with_plain_text(figure, path)


def _draw_row_curve(
    axes: Axes, row: ComparisonRow, row_index: int, metric: str, axis_metric: str | None
) -> None:
    """Draws `metric` at the steps that all seeds have, and marks each run's selected round."""
    step_sets = ({step for step in history if metric in history[step]} for history in row.histories)
    steps = sorted(set.intersection(*step_sets))
    values = np.array([[history[step][metric] for step in steps] for history in row.histories])
    x = np.mean([_compute_x_values(run, axis_metric, steps) for run in row.histories], axis=0)
    mean, deviation = values.mean(axis=0), values.std(axis=0, ddof=len(values) > 1)
    style_index, color_index = divmod(row_index, _COLOR_COUNT)
    color = colormaps["tab10"](color_index)
    axes.plot(x, mean, _LINE_STYLES[style_index], label=_format_label(row), color=color)
    axes.fill_between(x, mean - deviation, mean + deviation, alpha=0.15, linewidth=0, color=color)
    for history, (step, _) in zip(row.histories, row.selections.values(), strict=False):
        if metric in history.get(step, ()):
            marker_x = _compute_x_values(history, axis_metric, [step])
            axes.plot(marker_x, [history[step][metric]], "o", mec="black", color=color)


def _draw_series(axes: Axes, series: _Series) -> None:
    """Draws lines with error bars if every x is a number, or else grouped bars."""
    x_values = list(dict.fromkeys(x for points in series.values() for x, *_ in points))
    numbers = [number for x in x_values if (number := parse_float(str(x))) is not None]
    is_numeric = len(numbers) == len(x_values)
    for index, (label, points) in enumerate(series.items()):
        x, means, deviations = zip(*points, strict=True)
        if is_numeric:
            positions = list(map(float, x))
            axes.errorbar(positions, means, deviations, marker="o", capsize=3, label=label)
        else:
            width = 0.8 / len(series)
            centers = np.array(list(map(x_values.index, x))) + (index + 0.5) * width - 0.4
            axes.bar(centers, means, width, yerr=deviations, label=label)
            axes.set_xticks(range(len(x_values)), x_values)
    if is_numeric and 0 < _MIN_LOG_SCALE_RATIO * np.min(numbers) < np.max(numbers):
        axes.set_xscale("log")
    axes.grid(alpha=0.3, axis="y")


def _add_notes(figure: Figure, notes: Sequence[str]) -> None:
    if notes:
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize="small")


def _find_axis_setting(table: ComparisonTable) -> int:
    """Returns the index of the last setting that has a value in every row, or else 0."""
    indices = range(len(table.settings))
    return max((i for i in indices if all(row.settings[i] for row in table.rows)), default=0)


def _compute_x_values(
    history: History, axis_metric: str | None, steps: Sequence[int]
) -> list[float]:
    """Returns the round, simulated time or cumulative megabytes at each of `steps`."""
    if axis_metric is None:
        return list(steps)
    if axis_metric == "time/simulated_s":
        return [history[step].get(axis_metric, np.nan if step else 0) for step in steps]
    all_steps = sorted(history)
    megabytes = (
        (history[step].get("bytes/up", 0) + history[step].get("bytes/down", 0)) / 1e6
        for step in all_steps
    )
    totals = dict(zip(all_steps, accumulate(megabytes), strict=True))
    return [totals[step] for step in steps]


def _format_label(row: ComparisonRow) -> str:
    # The leading space is needed because Matplotlib hides a label that starts with an underscore.
    return " " + ", ".join(filter(None, row.settings))[:_MAX_LABEL_LENGTH]
