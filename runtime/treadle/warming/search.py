"""A search of a family's choices for every kernel that they lead to.

There are too many combinations to try them all. But a kernel's variants differ from each other by
one choice at a time, such as a tile's height or whether there is a bias. So each call that needs a
new kernel is tried again with every other answer to each one of its choices. Random starts reach
the kernels that only several changes at once lead to.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from math import prod
from random import Random
from typing import Any, TypeVar

from treadle.core.jobs import current
from treadle.core.layout import CacheLayout, Layout, QuantLayout
from treadle.ops import Call
from treadle.warming.choices import Choices, Types
from treadle.warming.families import Family

K = TypeVar("K", bound=Hashable)

_RANDOM_STARTS = 100
_MANY_ROWS = 512


def explore(needs: Callable[[Choices], Iterable[K]], types: Types) -> list[K]:
    """All that `needs` is found to give, in the same order on every run."""
    found: dict[K, None] = {}
    random = Random(0)
    starts = [Choices(types), *(Choices(types, random=random) for _ in range(_RANDOM_STARTS))]
    for start in starts:
        waiting: deque[tuple[Choices, int | None]] = deque([(start, None)])
        while waiting:
            current.job.checkpoint()
            (choices, changed), known = waiting.popleft(), len(found)
            found.update(dict.fromkeys(needs(choices)))
            if len(found) > known or choices is starts[0]:
                waiting.extend(_neighbours(choices, changed))
    return list(found)


def _neighbours(choices: Choices, changed: int | None) -> Iterator[tuple[Choices, int]]:
    """Each differs in one answer, whose position comes with it.

    The answer that was `changed` to get here stays, since its other options are already waiting.
    """
    answers = choices.answers
    for at, count in enumerate(choices.option_counts):
        for other in range(count):
            if at != changed and other != answers[at]:
                yield Choices(choices.types, [*answers[:at], other, *answers[at + 1 :]]), at


def usual_calls(family: Family, types: Types) -> list[Call]:
    """For an engine whose kernels cannot be listed, as when sizes are compiled into them.

    There is a call for each combination of types, at usual sizes and for several counts of rows.
    """
    first_of_kind: dict[Hashable, Call] = {}

    def kinds(choose: Choices) -> Iterator[Hashable]:
        if call := family.call(choose):
            rows = prod(call.outputs[0].shape[:-1]) if call.outputs else 1
            scale = 0 if call.formula else min(rows, _MANY_ROWS).bit_length()
            kind = call.formula, scale, *map(_type_of, call.args.values())
            first_of_kind.setdefault(kind, call)
            yield kind

    return [first_of_kind[kind] for kind in explore(kinds, types)]


def _type_of(argument: Any) -> object:
    if isinstance(argument, QuantLayout):
        return argument.qtype
    return argument.dtype if isinstance(argument, Layout | CacheLayout) else type(argument)
