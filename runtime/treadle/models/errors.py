"""The error of a model that cannot be run as its files describe it."""

from treadle import TreadleError

MOST_LISTED = 6


class ModelError(TreadleError, ValueError):
    """A model's files are damaged or incomplete, or ask for something that is not implemented."""


def listed(noun: str, names: list[str]) -> str:
    """For a message, as in `tensors 'a', 'b' and 9 more`."""
    shown = ", ".join(f"{name!r:.200}" for name in names[:MOST_LISTED])
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return f"{noun}{'s' if len(names) > 1 else ''} {shown}{more}"
