"""Formats a comparison table as CSV, Markdown or LaTeX, and escapes user text in each."""

import csv
import io
import re
from collections.abc import Callable

from fedexp.experiment.comparison.summary_table import ComparisonRow, ComparisonTable, MetricSummary
from fedexp.experiment.storage.csv_escaping import escape_formula

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{character: f"{{{character}}}" for character in "[*"},  # after \\, they would be its argument
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_COUNT_HEADERS = ("seeds", "unfinished")
_SUMMARY_HEADERS = ("mean", "deviation")
_SELECTION_HEADERS = ("selected_by", "selected_rounds")
_MAX_LISTED_ROUNDS = 5


def format_cells(
    table: ComparisonTable, escape: Callable[[str], str], plus_minus: str = "±"
) -> list[list[str]]:
    """Returns the header and then each row of `table`, as lists of strings.

    Args:
        table: The comparison to format.
        escape: Applied to every cell that may contain user text.
        plus_minus: The symbol between a mean and its standard deviation.
    """

    def format_summary(summary: MetricSummary) -> str:
        mean, deviation = summary
        if mean is None:
            return ""
        spec = ".4f" if 1e-2 <= abs(mean) < 1e3 or not mean else ".4g"
        suffix = "" if deviation is None else f" {plus_minus} {deviation:{spec}}"
        return f"{mean:{spec}}{suffix}"

    def format_text(cell: str) -> str:
        return escape(" ".join(cell.split()))

    has_unfinished_runs = any(row.unfinished_count for row in table.rows)
    count_headers = _COUNT_HEADERS if has_unfinished_runs else _COUNT_HEADERS[:1]
    rows = [
        [
            *map(format_text, row.settings),
            *map(str, (len(row.histories), row.unfinished_count)[: len(count_headers)]),
            *map(format_summary, row.summaries),
            *map(format_text, (row.criterion, _format_rounds(row)) if table.is_best else ()),
        ]
        for row in table.rows
    ]
    selection_headers = _SELECTION_HEADERS if table.is_best else ()
    headers = (*table.settings, *count_headers, *table.metrics, *selection_headers)
    return [list(map(format_text, headers)), *rows]


def _format_rounds(row: ComparisonRow) -> str:
    rounds = [selection.round for selection in row.selections.values()]
    if len(rounds) > _MAX_LISTED_ROUNDS:
        return f"{min(rounds)} to {max(rounds)}"
    return ", ".join(map(str, rounds))


def to_csv(table: ComparisonTable) -> str:
    """Formats `table` with unrounded numbers, and two columns for each metric."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    metric_headers = (f"{name} {suffix}" for name in table.metrics for suffix in _SUMMARY_HEADERS)
    selection_headers = _SELECTION_HEADERS if table.is_best else ()
    headers = (*table.settings, *_COUNT_HEADERS, *metric_headers, *selection_headers)
    writer.writerow(map(escape_formula, headers))
    for row in table.rows:
        settings = map(escape_formula, row.settings)
        numbers = (number for summary in row.summaries for number in summary)
        fields = [*settings, len(row.histories), row.unfinished_count, *numbers]
        rounds = " ".join(str(selection.round) for selection in row.selections.values())
        writer.writerow([*fields, row.criterion, rounds] if table.is_best else fields)
    return buffer.getvalue()


def to_markdown(table: ComparisonTable) -> str:
    """Formats `table` as a pipe table, followed by its notes."""
    header, *rows = format_cells(table, _escape_markdown)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    notes = ["", *map(_escape_markdown, table.notes)] if table.notes else []
    return "\n".join([*lines, *notes, ""])


def to_latex(table: ComparisonTable) -> str:
    """Formats `table` as a `tabular` environment, which needs the package booktabs."""
    header, *rows = format_cells(table, _escape_latex, r"$\pm$")
    header_line, *row_lines = (" & ".join(row) + r" \\" for row in (header, *rows))
    alignments = "l" * len(table.settings) + "r" * (len(header) - len(table.settings))
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header_line, r"\midrule"]
    notes = (
        rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {_escape_latex(note)}}} \\"
        for note in table.notes
    )
    return "\n".join([*lines, *row_lines, r"\bottomrule", *notes, r"\end{tabular}", ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!:@])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX_ESCAPES))


TABLE_FORMATTERS = {"csv": to_csv, "markdown": to_markdown, "latex": to_latex}
