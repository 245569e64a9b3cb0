"""Writes the tables and plots of a comparison to a directory."""

from pathlib import Path

from fedexp.experiment.comparison.comparison_plots import plot_mean_curves, plot_outcomes
from fedexp.experiment.comparison.formats import to_csv, to_latex, to_markdown
from fedexp.experiment.comparison.summary_table import ComparisonTable
from fedexp.experiment.storage.atomic_files import write_text

_TABLE_FILES = {"table.csv": to_csv, "table.md": to_markdown, "table.tex": to_latex}


def write_comparison(directory: Path, table: ComparisonTable) -> list[str]:
    """Writes `table` in each format and as plots, and returns the names of the files.

    A plot that `table` has no data for is deleted from `directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for name, format_table in _TABLE_FILES.items():
        write_text(directory / name, format_table(table))
    file_names = list(_TABLE_FILES)
    has_values = any(row.summaries and row.summaries[0].mean is not None for row in table.rows)
    for name, plot_table, has_data in (
        ("curves.png", plot_mean_curves, has_values),
        ("outcomes.png", plot_outcomes, has_values and bool(table.settings)),
    ):
        (directory / name).unlink(missing_ok=True)
        if has_data:
            plot_table(directory / name, table)
            file_names.append(name)
    return file_names
