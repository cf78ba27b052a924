"""Cells for the CSV files that people open in a spreadsheet."""

FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(cell: str) -> str:
    """Puts an apostrophe before a name that a spreadsheet would run as a formula. Not for numbers."""
    return f"'{cell}" if cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(FORMULA_STARTS) else cell
