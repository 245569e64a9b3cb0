"""Protects CSV files against formula injection."""

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(cell: str) -> str:
    """Prefixes `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_number = cell.removeprefix("-").replace(".", "", 1).isdecimal()
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) and not is_number else cell
