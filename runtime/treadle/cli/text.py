"""Text for a terminal."""

import re
import sys
from collections.abc import Iterable, Sequence

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(value: object) -> str:
    """With control characters escaped, since names and metadata come from strangers' files."""
    return "".join(
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value)
    )


def write(text: str) -> None:
    """Show a model's text at once. On a terminal, tabs and line feeds are its only controls."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda found: printable(found[0]), text)
    print(text, end="", flush=True)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long name must not pad every other row to its length.
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
