"""A model that embeds, reranks or classifies text."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from os import PathLike
from typing import NamedTuple, Self

import anyio
import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle import (
    ComputeBackend,
    DTypeLike,
    InvalidArgumentError,
    NotInitializedError,
    QuantLike,
    UnsupportedError,
)
from treadle.models.encoding.files import ScoreActivation
from treadle.models.encoding.inputs import Input, InputReader
from treadle.models.encoding.packing import Tokens
from treadle.models.encoding.passes import PASS_TOKENS, Passes
from treadle.models.encoding.pipeline import Pipeline, Task
from treadle.models.source import Source
from treadle.models.threads import TOKENIZING_THREADS, in_thread
from treadle.serving import OverloadedError

_TOKENIZED_AT_ONCE = 256
"""A cancelled call stops after at most this many more texts."""


class _Loaded(NamedTuple):
    pipeline: Pipeline
    reader: InputReader
    passes: dict[Task, Passes]


class Encoder(anyio.AsyncContextManagerMixin):
    """Entering loads `source`, a Hub name or a folder, and leaving frees it.

    Texts go through the network about `pass_tokens` at a time, and concurrent calls share those
    passes. Beyond `max_calls` unfinished calls, another raises `OverloadedError`. Cancelling a call
    stops its work. What describes the model is known only inside `async with`. Unless `warm`,
    entering leaves each kernel to the first call that needs it.
    """

    def __init__(
        self,
        backend: ComputeBackend,
        source: Source | str | PathLike[str],
        *,
        quantize: QuantLike | None = None,
        dtype: DTypeLike | None = None,
        warm: bool = True,
        progress: bool = True,
        pass_tokens: int = PASS_TOKENS,
        max_calls: int = 1024,
    ) -> None:
        for name, value in ("pass_tokens", pass_tokens), ("max_calls", max_calls):
            if not value >= 1:
                raise InvalidArgumentError(f"Encoder: {name} must be 1 or more, got {value}")
        self.backend = backend
        self._source, self._quantize, self._dtype = source, quantize, dtype
        self._progress, self._pass_tokens, self._max_calls = progress, pass_tokens, max_calls
        self._warm = warm
        self._state: _Loaded | None = None
        self._calls = 0

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        state = await in_thread(self._read)
        self._threads = anyio.CapacityLimiter(TOKENIZING_THREADS)
        async with AsyncExitStack() as stack:
            for checkpoint in state.pipeline.checkpoints:
                loading = checkpoint.loaded(self.backend, progress=self._progress, pack=True)
                await stack.enter_async_context(loading)
            for task in state.pipeline.widths:
                passes = Passes(
                    self.backend, state.pipeline, task, self._pass_tokens, self._max_calls
                )
                state.passes[task] = await stack.enter_async_context(passes)
                if self._warm:
                    await passes.warm(state.pipeline.max_length)
            self._state = state
            try:
                yield self
            finally:
                self._state = None

    def _read(self) -> _Loaded:
        pipeline = Pipeline(self._source, self._quantize, self._dtype)
        return _Loaded(pipeline, InputReader(pipeline), {})

    @property
    def _loaded(self) -> _Loaded:
        if self._state is None:
            raise NotInitializedError("Encoder: it is not loaded. Use it inside `async with`")
        return self._state

    @property
    def name(self) -> str:
        return self._loaded.pipeline.source.name

    @property
    def can_embed(self) -> bool:
        """True of a plain classifier too, which pools by the mean. Its own task is to score."""
        return "embed" in self._loaded.passes

    @property
    def can_score(self) -> bool:
        return "score" in self._loaded.passes

    @property
    def dimensions(self) -> int | None:
        """Of a vector, or None if it cannot embed."""
        return self._loaded.pipeline.widths.get("embed")

    @property
    def labels(self) -> tuple[str, ...]:
        """A name for each column of `score`."""
        return self._loaded.pipeline.labels

    @property
    def max_length(self) -> int:
        """The most tokens in a text or a pair, with its prompt and special tokens."""
        return self._loaded.pipeline.max_length

    @property
    def prompts(self) -> Mapping[str, str]:
        return self._loaded.pipeline.model_file.all_prompts

    @property
    def activation(self) -> ScoreActivation:
        """What `activate` applies."""
        return self._loaded.pipeline.activation

    @property
    def queued(self) -> int:
        """How many calls are waiting for a pass."""
        return sum(passes.queued for passes in self._loaded.passes.values())

    async def embed(
        self,
        texts: Iterable[Input],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> NDArray[np.float32]:
        """`[texts, dimensions]`. The arguments are those of `tokenize`."""
        return await self._run("embed", texts, truncate, prompt_name, prompt)

    async def score(
        self,
        items: Iterable[Input],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> NDArray[np.float32]:
        """Logits, `[items, labels]`, of texts or pairs. The arguments are those of `tokenize`."""
        return await self._run("score", items, truncate, prompt_name, prompt)

    async def tokenize(
        self,
        items: Iterable[Input],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[Tokens]:
        """Each item's tokens, to count by `len(tokens.ids)` and then give to `embed` or `score`.

        An item is a text, a pair of texts, or token ids. A text starts with `prompt`, or the one of
        `prompts` that is named, or else the model's default. Ids get no prompt and no special
        tokens. An item longer than `max_length` is an error, unless `truncate` is true.
        """
        reader, chosen = self._loaded.reader, self._loaded.reader.choose_prompt(prompt_name, prompt)
        if isinstance(items, str | bytes | Mapping | Tokens) or not isinstance(items, Iterable):
            raise InvalidArgumentError(
                f"Encoder: got one {type(items).__name__}. Give a list of texts, even for one"
            )
        given = list(items)
        tokens: list[Tokens] = []
        for first in range(0, len(given), _TOKENIZED_AT_ONCE):
            some = given[first : first + _TOKENIZED_AT_ONCE]
            tokens += await in_thread(
                reader.read, some, first, chosen, truncate, limiter=self._threads
            )
        return tokens

    def activate(self, logits: ArrayLike) -> NDArray[np.float32]:
        """What sentence-transformers' `CrossEncoder.predict` makes of the logits of `score`."""
        x = np.asarray(logits, np.float32)
        match self.activation:
            case "sigmoid":
                x = np.exp(-np.logaddexp(0, -x))
            case "softmax":
                x = np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))
            case "tanh":
                x = np.tanh(x)
        return x

    async def _run(
        self,
        task: Task,
        items: Iterable[Input],
        truncate: bool,
        prompt_name: str | None,
        prompt: str | None,
    ) -> NDArray[np.float32]:
        passes = self._loaded.passes.get(task)
        if passes is None:
            raise UnsupportedError(
                f"{self.name} cannot {task}: {self._loaded.pipeline.why_not(task)}"
            )
        if self._calls >= self._max_calls:
            raise OverloadedError(f"Encoder: {self._calls} calls are unfinished. Try again later")
        self._calls += 1
        try:
            return await passes.run(
                await self.tokenize(
                    items, truncate=truncate, prompt_name=prompt_name, prompt=prompt
                )
            )
        finally:
            self._calls -= 1
