"""The engine's scheduling, with no tensors. A slot of a page holds the prefix that was written."""

import random
import zlib

import pytest

from treadle.models.generation import Capacity
from treadle.models.generation.options import Options
from treadle.models.generation.scheduler import Generation, StepScheduler
from treadle.models.generation.speculation import Guesser
from treadle.serving import OverloadedError


def follows(prefix):
    """A model that mostly counts in a circle, and now and then depends on all that came before."""
    checksum = zlib.crc32(repr(list(prefix)).encode())
    return (prefix[-1] + 1) % 7 if checksum % 8 else checksum % 7


class Machine:
    """Runs steps as a model would, and checks every slot that attention would read."""

    def __init__(self, pages=1000, slots=16, max_queued=1000, rescaled_after=None):
        capacity = Capacity(16 * pages, pages, slots, max_queued)
        self.scheduler = StepScheduler(capacity, rescaled_after)
        self.rescaled_after, self.cache = rescaled_after or 16 * pages, {}

    def add(self, prompt, count, speculate=False, **options):
        guesser = Guesser(prompt) if speculate else None
        generation = Generation(
            list(prompt), len(prompt) + count, Options(**options), None, guesser
        )
        self.scheduler.add(generation)
        return generation

    def step(self):
        shares = self.scheduler.plan()
        for share, drawn in [(share, self.compute(share)) for share in shares]:
            generation = share.generation
            self.scheduler.advance(share, self.scheduler.accepted(share, drawn))
            assert len(generation.tokens) <= generation.limit
            if len(generation.tokens) == generation.limit:
                self.scheduler.remove(generation)
        return shares

    def compute(self, share):
        generation = share.generation
        tokens = [*generation.tokens[: share.end], *share.guesses]
        is_long = max(len(generation.tokens), len(tokens)) > self.rescaled_after
        assert is_long == (len(generation.tokens) > self.rescaled_after), "a guess crossed over"
        written = hash((generation.options.cache_salt, is_long))
        for position, token in enumerate(tokens):
            written, slot = hash((written, token)), (share.pages[position // 16], position % 16)
            if position >= share.start:
                self.cache[slot] = written
            assert self.cache[slot] == written
        return [follows(tokens[:end]) for end in range(share.end, len(tokens) + 1)]

    def finish(self):
        steps = []
        while shares := self.step():
            steps.append(shares)
            assert len(steps) < 10_000
        return steps

    def run(self, prompt, count=1, **options):
        generation = self.add(prompt, count, **options)
        self.finish()
        return generation


def words(count, seed=0):
    return random.Random(seed).choices(range(7), k=count)


@pytest.mark.parametrize("seed", range(12))
def test_every_sequence_reads_its_own_keys_whatever_else_goes_on(seed):
    chance = random.Random(seed)
    machine = Machine(chance.choice([9, 14, 30]), slots=5, rescaled_after=[None, 60][seed % 2])
    stems, kept = [words(80, stem) for stem in range(3)], []
    for _ in range(60):
        prompt = chance.choice(stems)[: chance.randint(1, 80)] + words(chance.randint(0, 9), seed)
        salt, speculate = chance.choice(["", "", "a"]), chance.random() < 0.6
        kept.append(machine.add(prompt, chance.randint(1, 50), speculate, cache_salt=salt))
        for _ in range(chance.randint(0, 12)):
            machine.step()
        if live := chance.random() < 0.2 and [
            *machine.scheduler.running,
            *machine.scheduler.waiting,
        ]:
            machine.scheduler.remove(leaving := chance.choice(live))
            kept.remove(leaving)
    machine.finish()
    for each in kept:
        ends = range(each.prompt_length, each.limit)
        assert each.tokens[each.prompt_length :] == [follows(each.tokens[:end]) for end in ends]
    status = machine.scheduler.status()
    assert (status.running, status.queued, status.free_pages) == (0, 0, status.pages)
    assert status.cached_tokens > 0
    assert 0 < status.accepted_tokens < status.guessed_tokens


def test_pages_are_taken_as_a_sequence_grows():
    machine = Machine(pages=100)
    machine.add(words(16), 1000)
    machine.step()
    assert machine.scheduler.status().free_pages == 99
    machine.step()
    assert machine.scheduler.status().free_pages == 98


def test_the_newest_is_set_aside_when_pages_run_out():
    machine = Machine(pages=6)
    old, new = machine.add(words(10, 1), 80), machine.add(words(10, 2), 80)
    machine.finish()
    assert (old.was_set_aside, new.was_set_aside) == (False, True)
    assert (len(old.tokens), len(new.tokens), new.cached_tokens) == (90, 90, 0)


def test_a_prefix_is_found_only_by_its_exact_tokens_and_salt():
    machine, prompt = Machine(), words(64)
    assert machine.run(prompt).cached_tokens == 0
    assert machine.run([*prompt, 1]).cached_tokens == 64
    assert machine.run(prompt).cached_tokens == 48, "the last token must be computed"
    assert machine.run([*prompt[:40], 9, *prompt[41:]]).cached_tokens == 32
    assert machine.run([9, *prompt[1:]]).cached_tokens == 0
    assert machine.run(prompt[16:]).cached_tokens == 0
    assert machine.run(prompt, cache_salt="other").cached_tokens == 0


def test_a_reply_is_cached_for_the_next_turn():
    machine = Machine()
    first = machine.run(words(10), 40)
    assert machine.run(first.tokens + words(5)).cached_tokens == 48


def test_the_least_recently_used_prefix_goes_first():
    machine, (a, b, c) = Machine(pages=5), (words(33, seed) for seed in range(3))
    for prompt in a, b, a, c:
        machine.run(prompt)
    assert [machine.run(prompt).cached_tokens for prompt in (a, b)] == [32, 0]


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    machine = Machine()
    for seed in range(4):
        machine.add(words(2000), 1, seed=seed)
    computed = sum(share.end - share.start for step in machine.finish() for share in step)
    assert computed <= 2000 + 512


def test_no_page_is_shared_across_the_length_at_which_rope_is_rescaled():
    machine, prompt = Machine(rescaled_after=40), words(60)
    machine.run(prompt[:39])
    assert machine.run(prompt).cached_tokens == 0
    assert machine.run(prompt[:40]).cached_tokens == 32


def test_a_short_prompt_does_not_wait_for_long_ones():
    machine = Machine()
    for seed in range(3):
        machine.add(words(3000, seed), 1)
    machine.step()
    hi = machine.add(words(30), 5)
    machine.step()
    assert len(hi.tokens) == 31


def test_a_long_prompt_is_not_starved_by_short_ones():
    machine = Machine()
    long = machine.add(words(1000), 1)
    for seed in range(4):
        for other in range(3):
            machine.add(words(200, 1 + 3 * seed + other), 1)
        machine.step()
    assert len(long.tokens) == 1001


def test_a_lone_prompt_runs_in_large_chunks_and_beside_a_reply_in_small_ones():
    machine = Machine()
    machine.add(words(1100), 100)
    assert [machine.step()[0].end for _ in range(3)] == [512, 1024, 1100]
    machine.add(words(1100, 1), 1)
    assert [share.end - share.start for share in machine.step()] == [1, 96]


def test_a_full_queue_refuses_at_once():
    machine = Machine(slots=2, max_queued=1)
    for _ in range(3):
        machine.add([1], 1)
    with pytest.raises(OverloadedError, match="Try again"):
        machine.add([1], 1)


def test_a_full_batch_makes_no_guesses():
    machine = Machine()
    for _ in range(8):
        machine.add([*range(7)] * 4, 20, speculate=True)
    machine.finish()
    assert machine.scheduler.status().guessed_tokens == 0


def test_a_guess_is_what_followed_the_longest_match():
    tokens = [1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 7, 7, 1, 2, 3]
    assert Guesser(tokens).guess(tokens, 15) == [4, 5, 6]
    assert Guesser(tokens).guess(tokens, 2) == [4, 5]
    assert Guesser([1, 2, 3]).guess([1, 2, 3], 15) == []
    assert Guesser([1, 2]).guess([1, 2] * 3, 15) == [1, 2, 1]


def test_misses_stop_the_guessing_until_a_longer_match_comes():
    copied = [*range(100, 140)]
    tokens = [*copied, 1, 2, 3, 4, 1, 2, 3]
    guesser = Guesser(tokens)
    assert guesser.guess(tokens, 15)
    for _ in range(20):
        guesser.learn(accepted=0)
    assert not guesser.guess(tokens, 15)
    assert guesser.guess(tokens + copied[:20], 15) == copied[20:35]
