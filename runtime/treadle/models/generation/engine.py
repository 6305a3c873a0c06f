"""Continuous batching: requests join and leave a running batch between its steps."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from traceback import clear_frames
from typing import Any, Self, TypeAlias, Unpack

import anyio
import numpy as np
from numpy.typing import NDArray

from treadle import (
    InvalidArgumentError,
    JobCancelledError,
    NotInitializedError,
    OutOfRangeError,
    TreadleError,
)
from treadle.models.decoder import Sizes
from treadle.models.generation.capacity import Capacity
from treadle.models.generation.grammar import Grammars, schema_grammar
from treadle.models.generation.options import GenerationOptions, Options, is_integer
from treadle.models.generation.reply import Reply, ReplyStream
from treadle.models.generation.roster import Roster
from treadle.models.generation.scheduler import EngineStatus, Generation, Share, StepScheduler
from treadle.models.generation.speculation import Guesser
from treadle.models.generation.step import Draws
from treadle.models.generation.tools import ToolUse, plan_tools
from treadle.models.generation.writer import Writer
from treadle.models.text import Tokenizer
from treadle.models.threads import TOKENIZING_THREADS, in_thread
from treadle.serving import background, retry_in_halves

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Prompt: TypeAlias = str | TokenIds | Sequence[Mapping[str, Any]]
"""Raw text, token ids, or chat messages."""


class Engine(anyio.AsyncContextManagerMixin):
    """Serves requests while it is entered.

    `run_step(shares)` does the tensor work, as in `runner.draw(pack(shares))` off the event loop.
    It must be safe to repeat, and must not write to the caches after it has returned or raised.
    `defaults` stand for the options that a request does not give.
    """

    def __init__(
        self,
        run_step: Callable[[Sequence[Share]], Awaitable[Draws]],
        tokenizer: Tokenizer,
        sizes: Sizes,
        capacity: Capacity,
        defaults: GenerationOptions | None = None,
    ) -> None:
        self.tokenizer, self.capacity = tokenizer, capacity
        self._run_step, self._sizes, self._defaults = run_step, sizes, defaults or {}
        self._roster = Roster(StepScheduler(capacity, sizes.rescaled_after))
        self._grammars = Grammars(tokenizer, min(tokenizer.size, sizes.vocabulary))
        self._threads = anyio.CapacityLimiter(TOKENIZING_THREADS)
        self._arrival: anyio.Event | None = None
        """None unless it is entered."""
        self._working: anyio.CancelScope | None = None

    def status(self) -> EngineStatus:
        return self._roster.status()

    async def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Reply:
        async with self.stream(prompt, **options) as pieces:
            return await pieces.finished()

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt, **options: Unpack[GenerationOptions]
    ) -> AsyncIterator[ReplyStream]:
        self._roster.require_room()
        generation, writer = await in_thread(self._prepare, prompt, options, limiter=self._threads)
        if self._arrival is None:
            raise NotInitializedError(
                "generate: the model is not loaded. Use it inside `async with`"
            )
        pieces = self._roster.add(generation, writer)
        self._arrival.set()
        try:
            yield pieces
        finally:
            self._roster.fail(
                generation, JobCancelledError("stream: it was left before its reply ended")
            )
            if self._working is not None and not self._roster:
                self._working.cancel()  # Nobody is left to want the step that is under way.

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        async with background() as tasks:
            self._arrival = anyio.Event()
            tasks.start_soon(self._serve)
            try:
                yield self
            finally:
                self._arrival = None
                self._roster.fail_all(JobCancelledError("generate: the model was unloaded"))

    # Requests. These run in a thread.

    def warm_up(self) -> None:
        """Build the tables that a first chat or schema would. Doing so holds the GIL for long."""
        control = self.tokenizer.decode(sorted(self.tokenizer.control_ids)[:1], keep_control=True)
        with suppress(TreadleError):  # A model need not take chats, or schemas.
            self.tokenizer.encode_chat([{"role": "user", "content": control}])
        with suppress(TreadleError):
            self._grammars.compile(schema_grammar({}))

    def _prepare(self, prompt: Prompt, given: Mapping[str, Any]) -> tuple[Generation, Writer]:
        options = Options.parse(given, self._defaults)
        tool_use = plan_tools(self.tokenizer, options)
        ids = checked_ids(self._encode(prompt, tool_use), self._sizes.vocabulary)
        generation = Generation(ids, self._limit(len(ids), options.max_tokens), options)
        grammar = tool_use.grammar if tool_use else None
        if grammar is None and options.schema is not None:
            grammar = schema_grammar(options.schema)
        if grammar is not None:
            if options.ignore_eos:
                raise InvalidArgumentError(
                    "generate: a schema or a forced tool ends the reply, so leave out ignore_eos"
                )
            generation.grammar = self._grammars.compile(grammar)
        if options.speculate:
            generation.guesser = Guesser(ids)
        stop_ids = () if options.ignore_eos else self.tokenizer.stop_ids
        markers, parser = (tool_use.markers, tool_use.parser) if tool_use else ((), None)
        text = self.tokenizer.stream(ids, options.stop, keep_control=markers)
        return generation, Writer(text, stop_ids, generation.limit - len(ids), parser)

    def _encode(self, prompt: Any, tool_use: ToolUse | None) -> Any:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return tool_use.encode(prompt) if tool_use else self.tokenizer.encode_chat(prompt)
        if tool_use:
            raise InvalidArgumentError("generate: with tools, the prompt must be chat messages")
        return self.tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt

    def _limit(self, prompt_length: int, max_tokens: int | None) -> int:
        context = self.capacity.context
        if prompt_length + (max_tokens or 1) > context:
            raise InvalidArgumentError(
                f"generate: a prompt of {prompt_length} tokens and a reply of "
                f"{max_tokens or 'at least 1'} do not fit the context of {context}. "
                f"Shorten the prompt{', or lower max_tokens' if prompt_length < context else ''}"
            )
        return context if max_tokens is None else prompt_length + int(max_tokens)

    # Steps

    async def _serve(self) -> None:
        while self._arrival is not None:
            if not self._roster:
                self._arrival = anyio.Event()
                await self._arrival.wait()
            with anyio.CancelScope() as self._working:
                await self._work()
            self._roster.announce()

    async def _work(self) -> None:
        """Until there is nothing to do."""

        async def attempt(some: Sequence[Share]) -> None:
            await (self._advance(shares) if some is shares else self._step(some))
            self._roster.announce()

        def fail(share: Share, error: Exception) -> None:
            clear_frames(error.__traceback__)  # Or whoever keeps the error keeps the whole model.
            self._roster.fail(share.generation, error)

        while shares := self._roster.plan():
            await retry_in_halves(attempt, shares, fail)

    async def _advance(self, shares: list[Share]) -> None:
        """Run this step, and any after it. If one fails, `shares` must be left holding that one."""
        await self._step(shares)

    async def _step(self, shares: Sequence[Share]) -> None:
        if live := self._roster.live(shares):
            self._roster.deliver(live, await self._run_step(live))


def checked_ids(given: object, vocabulary: int) -> list[int]:
    ids = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(ids, list | tuple | range) or not all(map(is_integer, ids)):
        raise InvalidArgumentError(
            "a prompt is text, a list of token ids, or a list of messages such as "
            f'{{"role": "user", "content": "Hello"}}, not this {type(given).__name__}'
        )
    if not ids:
        raise InvalidArgumentError("the prompt is empty. Give at least one token")
    for token in min(ids), max(ids):
        if not 0 <= token < vocabulary:
            raise OutOfRangeError(
                f"the prompt has the token id {token}, but ids run from 0 to {vocabulary - 1}"
            )
    return list(map(int, ids))
