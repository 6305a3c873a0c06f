"""Which pages of the key-value cache are free, in use, or kept for a later prompt."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return (tokens + PAGE_SIZE - 1) // PAGE_SIZE


class Contents(NamedTuple):
    """All that decides a full page's keys and values."""

    before: Hashable
    """The page before it, or for a first page, what sequences must have in common to share it."""
    tokens: tuple[int, ...]


class PagePool:
    """Counts references to pages, and finds full ones again by their exact contents.

    A number can stand for the page before, because that page is always evicted later: whoever
    holds a page holds all before it, and releases them from last to first.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._references = [0] * pages
        self._empty = list(reversed(range(pages)))
        """A stack, so that memory which has been touched is used before any which has not."""
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Full pages that nobody holds, from the least recently used."""
        self._page_with: dict[Contents, int] = {}
        self._contents_of: dict[int, Contents] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def take(self) -> int:
        """A page to write to. One must be free."""
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_with[self._contents_of.pop(page)]
        self._references[page] = 1
        return page

    def find(self, contents: Contents) -> int | None:
        """Hold the page that has these contents, if there is one."""
        page = self._page_with.get(contents)
        if page is not None:
            self._references[page] += 1
            self._idle.pop(page, None)
        return page

    def publish(self, page: int, contents: Contents) -> int:
        """Let others find a full page. Returns it, or an older twin that is now held instead."""
        twin = self.find(contents)
        if twin is not None:
            self.release([page])
            return twin
        self._page_with[contents], self._contents_of[page] = page, contents
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] > 0:
                continue
            if page in self._contents_of:
                self._idle[page] = None
            else:
                self._empty.append(page)
