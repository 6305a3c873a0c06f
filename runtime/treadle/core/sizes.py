"""Arithmetic on counts and byte sizes."""

ALIGNMENT = 64


def ceil_div(amount: int, unit: int) -> int:
    """How many units it takes to cover the amount."""
    return (amount + unit - 1) // unit


def aligned(amount: int, to: int = ALIGNMENT) -> int:
    """Rounded up to a multiple of `to`."""
    return ceil_div(amount, to) * to


def readable(nbytes: int) -> str:
    power = min(4, max(0, nbytes.bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
