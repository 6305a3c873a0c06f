"""A few small steps that between them need the kernels that serving will need."""

from treadle.models.generation.capacity import Capacity
from treadle.models.generation.options import Options
from treadle.models.generation.pages import pages_for
from treadle.models.generation.runner import Runner
from treadle.models.generation.scheduler import SHARED_PROMPT_CHUNK, Generation, Share
from treadle.models.generation.step import pack

_LONG = 1024
"""Attention over this many keys may take other kernels than over a few."""
_COUNTS = 1, 4, 6, 16, SHARED_PROMPT_CHUNK
"""Products take their tiles by the number of tokens."""
_EXTRAS = Options(logprobs=1, repetition_penalty=2, frequency_penalty=1)


def warm_up(runner: Runner, ending: Runner, capacity: Capacity) -> None:
    """Call it before any page is in use.

    `ending` runs only the last two layers, since capturing them all would delay the first token.
    """
    # Layers may differ in their windows and their weights' types, so one step goes through all.
    decoding = _share(1, min(capacity.context, _LONG), _EXTRAS)
    runner.draw(pack([decoding], capacity.limits), may_capture=False)
    for count in sorted({min(each, capacity.context) for each in _COUNTS}):
        ending.draw(pack([_share(count, count, Options())], capacity.limits))


def _share(count: int, length: int, options: Options) -> Share:
    """The last `count` tokens of a sequence that has only page 0, over and over."""
    generation = Generation([0] * length, length + 1, options)
    return Share(generation, length - count, length, (), [0] * pages_for(length))
