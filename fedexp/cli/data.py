"""`fedexp data`: shows and plots a dataset and its partition among clients."""

import json
import os
from argparse import Namespace
from typing import Any

from rich.console import Console

from fedexp.cli.output import create_console, create_table, escape_unprintable
from fedexp.core.errors import UsageError
from fedexp.data.population import Population
from fedexp.experiment.build.data_report import create_data_report, format_value_list
from fedexp.experiment.build.dataset_builder import load_clients
from fedexp.experiment.config.hydra_composition import compose_config

_MAX_COLUMNS = 100


def main(options: Namespace) -> int:
    config = compose_config(options.overrides)
    population = load_clients(config)
    if not isinstance(population, Population):
        raise UsageError(f"dataset={config['dataset'].label} has no rows to show.")
    report = create_data_report(population)
    if options.json:
        print(json.dumps(report, indent=2))
        return 0
    console = create_console()
    _print_source(console, report)
    _print_partition(console, report)
    _print_label(console, report)
    from fedexp.experiment.artifacts.plots import plot_clients

    plot_path = config.experiment_directory / "data.png"
    try:
        plot_path.parent.mkdir(parents=True, exist_ok=True)
        plot_clients(plot_path, report)
    except OSError as error:
        raise UsageError(f"The plot cannot be written under output_dir: {error}.") from error
    console.print(f"Plot: {os.path.relpath(plot_path)}", soft_wrap=True)
    return 0


def _print_source(console: Console, report: dict[str, Any]) -> None:
    """Prints the files that were read, their columns, and the reader's notes."""
    if files := report["files"]:
        prefix = f"{len(files):,} files in " if len(files) > 1 else ""
        console.print(f"Read {prefix}{os.path.commonpath(files)}\n", soft_wrap=True)
    if columns := report["columns"]:
        table = create_table("column", "role", "type", "gaps", "in the training rows")
        for column in columns[:_MAX_COLUMNS]:
            cells = column["name"], column["role"], column["type"], str(column["gaps"] or "")
            table.add_row(*map(escape_unprintable, (*cells, column["detail"])))
        console.print(table)
        if len(columns) > _MAX_COLUMNS:
            console.print(f"and {len(columns) - _MAX_COLUMNS:,} more, which --json lists")
    if report["unused"]:
        console.print(escape_unprintable(f"Not used: {format_value_list(report['unused'])}"))
    for note in report["notes"]:
        console.print(escape_unprintable(note), style="yellow")


def _print_partition(console: Console, report: dict[str, Any]) -> None:
    table = create_table("use", "rows", "clients")
    for split, counts in report["uses"].items():
        table.add_row(split, f"{counts['rows']:,}", f"{counts['clients']:,}")
    console.print("", table, "")
    min_size, max_size = report["sizes"][-1][0], report["sizes"][0][0]
    console.print(f"Each client has {min_size:,} to {max_size:,} training rows.")
    console.print(f"The type of a row is {report['row']}.")


def _print_label(console: Console, report: dict[str, Any]) -> None:
    if report["classes"]:
        names = f": {format_value_list(report['class_names'])}" if report["class_names"] else ""
        console.print(escape_unprintable(f"The label has {report['classes']:,} classes{names}."))
    elif "y=" in report["row"]:
        console.print("The label is a regression target.")
    else:
        console.print("There is no label.")
    if report["majority"] is not None:
        console.print(f"The majority class has a test accuracy of {report['majority']:.1%}.")
