"""Plain-text tables for the commands' results. No cell is wrapped or cut, whatever the terminal's width."""

from collections.abc import Sequence
from itertools import zip_longest


def aligned(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """The first columns are text, and the others are aligned to the right. A row may end early."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return [
        "  ".join(
            cell.ljust(widths[place]) if place < text_columns else cell.rjust(widths[place])
            for place, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
