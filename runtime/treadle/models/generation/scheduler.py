"""Which tokens each step computes, and in which pages. Nothing here touches a tensor."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.models.generation.capacity import Capacity
from treadle.models.generation.grammar import Grammar
from treadle.models.generation.options import Options
from treadle.models.generation.pages import PAGE_SIZE, Contents, PagePool, pages_for
from treadle.models.generation.speculation import Guesser
from treadle.serving import OverloadedError

PROMPT_CHUNK = 512
"""How much prompt a step takes in while no sequence is decoding."""
SHARED_PROMPT_CHUNK = 96
"""And while some are. It bounds the pause that a long prompt causes them."""
GUESSING_STEP = 16
"""A step's guesses fill it up to this many tokens. Past that, each costs as much as it saves."""
MOST_GUESSERS = 4
"""With more sequences decoding, the batch is full enough without guesses."""


@dataclass(eq=False)
class Generation:
    """One request's sequence."""

    tokens: list[int]
    """The prompt, and then the reply so far."""
    limit: int
    """The length at which it ends, if nothing ends it sooner."""
    options: Options
    grammar: Grammar | None = None
    guesser: Guesser | None = None
    pages: list[int] = field(default_factory=list)
    computed: int = 0
    """How many tokens have their keys and values in `pages`."""
    cached_tokens: int = 0
    """How many of the prompt's tokens it never had to compute."""
    was_set_aside: bool = False
    is_rescaled: bool = False
    """Whether its pages are those of a sequence longer than `Sizes.rescaled_after`."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_pages(self) -> int:
        return max(0, pages_for(len(self.tokens)) - len(self.pages))

    def contents(self, index: int) -> Contents:
        before = self.pages[index - 1] if index else (self.options.cache_salt, self.is_rescaled)
        return Contents(before, tuple(self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]))


class Share(NamedTuple):
    """A generation's part in a step: its tokens from `start` to `end`, and then the guesses.

    The step draws a token to follow the one before `end`, and one to follow each guess.
    """

    generation: Generation
    start: int
    end: int
    guesses: Sequence[int]
    pages: Sequence[int]


class EngineStatus(NamedTuple):
    """An engine at one moment. The fields from `prompt_tokens` on are totals since it started."""

    running: int
    queued: int
    pages: int
    free_pages: int
    cached_pages: int
    """The free pages that still hold a prefix."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    set_aside: int = 0
    steps: int = 0


class StepScheduler:
    """Call `plan`, compute its shares, and `advance` each, in turn. `remove` at any time.

    Only `plan` hands out pages to write to, so none changes hands under a running step.
    """

    def __init__(self, capacity: Capacity, rescaled_after: int | None = None) -> None:
        self._capacity, self._pool = capacity, PagePool(capacity.pages)
        self._rescaled_after = rescaled_after or capacity.context
        self._totals = Counter[str]()
        self.running: list[Generation] = []
        """From the oldest."""
        self.waiting: deque[Generation] = deque()

    def status(self) -> EngineStatus:
        pool, counts = self._pool, (len(self.running), len(self.waiting))
        return EngineStatus(*counts, pool.size, pool.free, pool.idle, **self._totals)

    def require_room(self) -> None:
        capacity = self._capacity
        if len(self.running) + len(self.waiting) >= capacity.slots + capacity.max_queued:
            raise OverloadedError(
                f"generate: {len(self.running)} requests are running and {len(self.waiting)} are "
                "waiting. Try again later"
            )

    def add(self, generation: Generation) -> None:
        self.require_room()
        generation.is_rescaled = len(generation.tokens) > self._rescaled_after
        self.waiting.append(generation)
        self._totals["prompt_tokens"] += generation.prompt_length

    def remove(self, generation: Generation) -> None:
        (self.running if generation in self.running else self.waiting).remove(generation)
        self._release(generation)

    def plan(self) -> list[Share]:
        """The next step. It is empty only if there is nothing to do."""
        self._admit()
        shares: list[Share] = []
        while self.running and not shares:
            wanted = self._wanted_work()
            # The oldest go first, and may set the newest aside, which ends this loop sooner.
            for generation in self.running:
                if generation in wanted and (share := self._share(generation, *wanted[generation])):
                    shares.append(share)
        self._totals["steps"] += bool(shares)
        return shares

    def accepted(self, share: Share, drawn: Sequence[int]) -> Sequence[int]:
        """The draws that count: each up to the first that differs from its guess."""
        generation, guesses = share.generation, share.guesses
        if share.end < len(generation.tokens):
            return ()
        hits = 0
        while hits < len(guesses) and drawn[hits] == guesses[hits]:
            hits += 1
        if guesses and generation.guesser is not None:
            generation.guesser.learn(hits)
            self._totals.update(guessed_tokens=len(guesses), accepted_tokens=hits)
        return drawn[: hits + 1]

    def advance(self, share: Share, tokens: Sequence[int]) -> None:
        """Note that a share was computed, and that it added these accepted tokens."""
        generation, pages = share.generation, share.generation.pages
        generation.tokens += tokens
        generation.computed = len(generation.tokens) - 1 if tokens else share.end
        self._totals["generated_tokens"] += len(tokens)
        for index in range(share.start // PAGE_SIZE, generation.computed // PAGE_SIZE):
            pages[index] = self._pool.publish(pages[index], generation.contents(index))
        if len(generation.tokens) > self._rescaled_after and not generation.is_rescaled:
            self._release(generation)
            generation.is_rescaled = True

    def _admit(self) -> None:
        """Start those that wait, in order, while all that run would have a page to spare."""
        while self.waiting and len(self.running) < self._capacity.slots:
            generation = self.waiting[0]
            reused = self._reuse_pages(generation)
            promised = sum(each.missing_pages + 1 for each in self.running)
            if self.running and generation.missing_pages + promised > self._pool.free:
                self._release(generation)
                return
            self._count_cached(generation, reused)
            self.running.append(self.waiting.popleft())

    def _reuse_pages(self, generation: Generation) -> int:
        """Skip the tokens whose pages are cached, and count them. The last token must be run."""
        pages, before = generation.pages, generation.computed
        while generation.pending > PAGE_SIZE and generation.computed == len(pages) * PAGE_SIZE:
            page = self._pool.find(generation.contents(len(pages)))
            if page is None:
                break
            pages.append(page)
            generation.computed += PAGE_SIZE
        return generation.computed - before

    def _count_cached(self, generation: Generation, reused: int) -> None:
        """Finding its own pages again is no saving."""
        if not generation.was_set_aside and len(generation.tokens) == generation.prompt_length:
            generation.cached_tokens += reused
            self._totals["cached_tokens"] += reused

    def _wanted_work(self) -> dict[Generation, tuple[int, Sequence[int]]]:
        """How many tokens each would compute, and what it would guess, given the pages."""
        decoding = [each for each in self.running if each.pending == 1]
        if len(decoding) == len(self.running):
            draws_each = min(GUESSING_STEP, self._capacity.limits.draws) // len(decoding)
            room = draws_each - 1 if len(decoding) <= MOST_GUESSERS else 0
            return {each: (1, self._guesses(each, room)) for each in decoding}
        prompts = [each for each in self.running if each.pending > 1]
        for generation in prompts:  # Another may have computed the same prefix meanwhile.
            self._count_cached(generation, self._reuse_pages(generation))
        counts = _divide(SHARED_PROMPT_CHUNK if decoding else PROMPT_CHUNK, prompts)
        counts.update(decoding)
        return {each: (count, ()) for each, count in counts.items() if count}

    def _guesses(self, generation: Generation, room: int) -> Sequence[int]:
        if generation.guesser is None or not room:
            return ()
        longest = generation.limit - 1
        if not generation.is_rescaled:
            longest = min(longest, self._rescaled_after)
        return generation.guesser.guess(
            generation.tokens, min(room, longest - len(generation.tokens))
        )

    def _share(self, generation: Generation, count: int, guesses: Sequence[int]) -> Share | None:
        """Find the pages for these tokens. None means that the generation was itself set aside."""
        pages, end = generation.pages, generation.computed + count
        if guesses and self._pool.free <= len(self.running):  # No guess is worth another's page.
            guesses = guesses[: pages_for(end) * PAGE_SIZE - end]
        while len(pages) * PAGE_SIZE < end + len(guesses):
            if self._pool.free:
                pages.append(self._pool.take())
            elif self._set_aside_newest() is generation:
                return None
        return Share(generation, generation.computed, end, guesses, pages)

    def _set_aside_newest(self) -> Generation:
        newest = self.running.pop()
        self._release(newest)
        newest.was_set_aside = True
        self.waiting.appendleft(newest)
        self._totals["set_aside"] += 1
        return newest

    def _release(self, generation: Generation) -> None:
        self._pool.release(generation.pages)
        generation.pages, generation.computed = [], 0  # A running step keeps the old list.


def _divide(room: int, prompts: Sequence[Generation]) -> Counter[Generation]:
    """Half goes to the oldest, so that none starves. The rest goes to those nearest their ends."""
    counts = Counter({prompts[0]: min(prompts[0].pending, room // 2)})
    room -= counts.total()
    for generation in sorted(prompts, key=lambda each: each.pending):
        more = min(room, generation.pending - counts[generation])
        counts[generation] += more
        room -= more
    return counts
