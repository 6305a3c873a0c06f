"""One stretch of memory, which values share by their lifetimes."""

from bisect import bisect_left, insort

from treadle.core.sizes import aligned


class Arena:
    """Hands out offsets. Each request takes the smallest hole that fits, or grows the arena."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes: dict[int, int] = {}
        """Of the parts in use, by their starts."""
        self._holes: list[tuple[int, int]] = []
        """Each one's size and start, in order."""
        self._hole_ends: dict[int, int] = {}
        self._hole_starts: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        size = aligned(nbytes or 1)
        at = bisect_left(self._holes, (size, 0))
        if at < len(self._holes):
            start = self._holes[at][1]
        else:  # A hole at the very end is made longer.
            start = self._hole_starts.get(self.nbytes, self.nbytes)
        end = self._remove_hole(start) if start in self._hole_ends else start
        if end > start + size:
            self._add_hole(start + size, end)
        self.nbytes = max(self.nbytes, start + size)
        self._sizes[start] = size
        return start

    def give_back(self, start: int) -> None:
        end = start + self._sizes.pop(start)
        if end in self._hole_ends:
            end = self._remove_hole(end)
        if start in self._hole_starts:
            start = self._hole_starts[start]
            self._remove_hole(start)
        self._add_hole(start, end)

    def _add_hole(self, start: int, end: int) -> None:
        insort(self._holes, (end - start, start))
        self._hole_ends[start], self._hole_starts[end] = end, start

    def _remove_hole(self, start: int) -> int:
        """Returns its end."""
        end = self._hole_ends.pop(start)
        del self._hole_starts[end]
        del self._holes[bisect_left(self._holes, (end - start, start))]
        return end
