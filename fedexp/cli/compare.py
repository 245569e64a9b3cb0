"""`fedexp compare`: tabulates and plots the runs of an experiment, averaged over seeds."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from fedexp.cli.output import create_console, create_table, escape_unprintable
from fedexp.core.errors import UsageError
from fedexp.experiment.comparison.formats import TABLE_FORMATTERS, format_cells
from fedexp.experiment.comparison.run_loading import load_runs
from fedexp.experiment.comparison.summary_table import ComparisonTable, compare_runs, parse_float
from fedexp.experiment.config.directories import get_experiment_directory

_LOGGED_YAML_LITERALS = {"true": "True", "false": "False", "null": "None"}
_UNWRAPPED_WIDTH = 10_000


def main(options: Namespace) -> int:
    output_directory = Path(options.output_dir).absolute()

    def matches_filters(params: dict[str, str]) -> bool:
        return all(
            _is_same_value(value, params.get(key, params.get(f"{key}.name", "")))
            for key, _, value in (condition.partition("=") for condition in options.filters)
        )

    runs = load_runs(options.name, output_directory, options.metric, options.best, matches_filters)
    if not runs:
        condition = f" with {' '.join(options.filters)}" if options.filters else ""
        raise UsageError(
            f"The experiment '{options.name}' has no runs{condition}. "
            "If MLflow lacks a run's parameters, `fedexp resume RUN` sends them."
        )
    table = compare_runs(runs, options.metric, options.best)
    if options.json:
        print(json.dumps(table.to_json(), indent=2))
        return 0
    if options.format:
        print(TABLE_FORMATTERS[options.format](table), end="")
    else:
        print_table(table)
    from fedexp.experiment.comparison.output_files import write_comparison

    directory = get_experiment_directory(output_directory, options.name) / "comparison"
    file_names = write_comparison(directory, table)
    print(f"Files: {', '.join(file_names)} in {os.path.relpath(directory)}", file=sys.stderr)
    return 0


def print_table(table: ComparisonTable) -> None:
    """Prints `table` and its notes. Rows wrap only on a terminal."""
    header, *rows = format_cells(table, escape_unprintable)
    rich_table, console = create_table(*header), create_console()
    for row in rows:
        rich_table.add_row(*row)
    console.width = console.width if console.is_terminal else _UNWRAPPED_WIDTH
    console.print(rich_table)
    for note in table.notes:
        console.print(escape_unprintable(note))


def _is_same_value(argument: str, logged_value: str) -> bool:
    """Whether a command-line `argument`, in YAML syntax, equals a logged parameter's value."""
    if (number := parse_float(argument)) is not None:
        return number == parse_float(logged_value)
    normalized = _LOGGED_YAML_LITERALS.get(argument, argument)
    return normalized.replace(" ", "") == logged_value.replace(" ", "")
