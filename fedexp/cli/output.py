"""Terminal output that never interprets user text as markup or control sequences."""

from rich.console import Console
from rich.table import Table


def create_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def create_table(*headers: str) -> Table:
    """Returns a borderless table. Its header row is hidden if all `headers` are empty."""
    table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="bold")
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def escape_unprintable(text: str) -> str:
    """Replaces the control characters in `text` with Python's backslash escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
