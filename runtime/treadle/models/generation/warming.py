"""A few small steps that between them need the kernels that serving will need."""

from treadle.models.generation.options import Options
from treadle.models.generation.pages import pages_for
from treadle.models.generation.runner import Runner
from treadle.models.generation.scheduler import SHARED_PROMPT_CHUNK, Generation, Share
from treadle.models.generation.step import Step, pack

_LONG = 1024
"""Attention over this many keys may take other kernels than over a few."""
_COUNTS = 1, 4, 6, 16, SHARED_PROMPT_CHUNK
"""Products take their tiles by the number of tokens."""
_EXTRAS = Options(logprobs=1, repetition_penalty=2, frequency_penalty=1)


def warm_up(runner: Runner, ending: Runner, context: int) -> None:
    """Call it before any page is in use.

    `ending` runs only the last two layers, since capturing them all would delay the first token.
    """
    # Layers may differ in their windows and their weights' types, so one step goes through all.
    runner.draw(_step(1, min(context, _LONG), _EXTRAS), may_capture=False)
    for count in sorted({min(each, context) for each in _COUNTS}):
        ending.draw(_step(count, count, Options()))


def _step(count: int, length: int, options: Options) -> Step:
    """The last `count` tokens of a sequence that has only page 0, over and over."""
    generation = Generation([0] * length, length + 1, options)
    return pack([Share(generation, length - count, length, (), [0] * pages_for(length))])
