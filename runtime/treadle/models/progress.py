"""The bar that shows weights being loaded."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle import LoadProgress


@contextmanager
def loading_bar(name: str, wanted: bool) -> Iterator[Callable[[LoadProgress], None] | None]:
    """The `progress` for `weights.load`. Only a terminal gets a bar."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=f"Loading {name!r}", unit="B", unit_scale=True, leave=False) as bar:

        def show(progress: LoadProgress) -> None:
            bar.total = progress.total
            bar.update(progress.done - bar.n)

        yield show
