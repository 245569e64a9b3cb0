"""Prints the final summary of a run or a sweep."""

import csv
import os
from collections import Counter
from itertools import islice
from pathlib import Path
from shlex import join, quote
from statistics import median
from typing import TYPE_CHECKING

from rich.filesize import decimal
from rich.table import Table

from fedexp.cli.compare import print_table
from fedexp.cli.output import create_console, create_table, escape_unprintable
from fedexp.experiment.build.baselines import BASELINE_ACCURACY
from fedexp.experiment.config.resolved_config import Config
from fedexp.experiment.storage.results import UNSCORED_CLIENTS, RunResult
from fedexp.experiment.storage.run_directory import read_mlflow_link

if TYPE_CHECKING:
    from fedexp.experiment.sweeps.sweep import SweepReport

_MAX_STATE_LENGTH = 200
_MAX_PREVIEW_ROWS, _MAX_PREVIEW_COLUMNS = 40, 8
_PRIVACY_TEMPLATE = (
    "Epsilon is for one {unit}, at delta {delta}; accountant: {accountant}; sampler: {sampler}; "
    "noise multiplier: {noise_multiplier}. Outside the bound: {outside_bound}."
)


def print_summary(config: Config, result: RunResult) -> None:
    """Prints the duration, final metrics, privacy terms and location of a finished run."""
    console, table = create_console(), _build_metric_table(result)
    features_path, state_path = result.folder / "features.csv", result.folder / "state.json"
    if state_path.exists() and not features_path.exists():
        table.add_row("state", state_path.read_text("utf-8").strip()[:_MAX_STATE_LENGTH])
    rounds = f"{config.rounds:,} round{'s' if config.rounds > 1 else ''}"
    round_seconds = median(_get_metric_values(result, "time/round_s"))
    console.print(
        f"Finished {rounds} in {result.seconds:.1f} s ({round_seconds:.3f} s per round)",
        style="bold green",
    )
    console.print(table)
    if features_path.exists():
        console.print(_build_csv_preview(features_path))
    if result.privacy:
        console.print(_PRIVACY_TEMPLATE.format(**result.privacy))
    _print_locations(config, result.folder)


def print_sweep(report: "SweepReport") -> None:
    """Prints the job counts, the comparison, the best job of a search, and the location."""
    assert report.table
    console = create_console()
    status_counts = Counter(outcome.status.lower() for outcome in report.outcomes)
    summary = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    console.print(f"Jobs: {summary}", style="bold red" if status_counts["failed"] else "bold green")
    print_table(report.table)
    if report.best_job:
        overrides = (override.removeprefix("++") for override in report.best_job.overrides)
        console.print(f"Best:   {join(['fedexp', 'run', *overrides])}", soft_wrap=True)
    _print_locations(report.jobs[0].config, report.directory)


def _build_metric_table(result: RunResult) -> Table:
    """Returns the last value of each metric, and the totals of bytes and of missing clients."""
    table = create_table("", "")
    for name, value in result.metrics.items():
        if name.startswith("bytes/"):
            table.add_row(name, f"{decimal(int(sum(_get_metric_values(result, name))))} in total")
        elif name == BASELINE_ACCURACY:
            table.add_row(name, f"{value:.4f} (the majority class)")
        elif not name.startswith(("time/", "clients/")):
            table.add_row(name, f"{value:.4f}")
    if simulated_times := _get_metric_values(result, "time/simulated_s"):
        table.add_row("time/simulated_s", f"{simulated_times[-1]:,.1f}")
    if absent_count := sum(_get_metric_values(result, "clients/absent")):
        table.add_row("clients/absent", f"{absent_count:,.0f} in total")
    if dropped_count := sum(_get_metric_values(result, "clients/dropped")) - absent_count:
        table.add_row("clients/dropped", f"{dropped_count:,.0f} in total, for NaN or infinity")
    if unscored_count := result.metrics.get(UNSCORED_CLIENTS):
        table.add_row(UNSCORED_CLIENTS, f"{unscored_count:,.0f} never trained, and are not scored")
    return table


def _get_metric_values(result: RunResult, name: str) -> list[float]:
    return [metrics[name] for metrics in result.history.values() if name in metrics]


def _build_csv_preview(path: Path) -> Table:
    """Returns the first rows and columns of a CSV file with a name and numbers in each row."""
    with path.open(encoding="utf-8", newline="") as file:
        lines = islice(csv.reader(file), _MAX_PREVIEW_ROWS + 1)
        header, *rows = (line[:_MAX_PREVIEW_COLUMNS] for line in lines)
    table = create_table(*header)
    for name, *cells in rows:
        table.add_row(escape_unprintable(name), *(cell and f"{float(cell):.6g}" for cell in cells))
    table.caption = f"{path.name} has the whole table"
    return table


def _print_locations(config: Config, run_directory: Path) -> None:
    console, project = create_console(), config.project_directory
    console.print(f"Files:  {os.path.relpath(run_directory, project)}", soft_wrap=True)
    if run_id := read_mlflow_link(run_directory)["id"]:
        output_directory = os.path.relpath(config.output_dir, project)
        flag = "" if output_directory == "outputs" else f" --output-dir {quote(output_directory)}"
        console.print(f"MLflow: run {run_id}; open it with: fedexp ui{flag}", soft_wrap=True)
