"""The tensor work of a step."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import CompiledFunction, DTypeLike, TensorLike, deferred_checks
from treadle.models.decoder import Batch, Decoder
from treadle.models.generation.pages import PAGE_SIZE
from treadle.models.generation.reply import Logprob
from treadle.models.generation.step import Draws, Extras, Shape, Step, unpack

_MOST_GRAPHS = 64


class Runner:
    """A loaded decoder's caches and graphs. Make it, and call it, in jobs of that backend.

    It draws only ids that are below `choices` and not `unused`. For a model that is split,
    `layers` is this part's range.
    """

    def __init__(
        self,
        decoder: Decoder,
        pages: int,
        cache_dtype: DTypeLike,
        choices: int,
        layers: range | None = None,
        unused: Collection[int] = (),
    ) -> None:
        self._decoder, self._choices = decoder, min(choices, decoder.sizes.vocabulary)
        self._backend = backend = decoder.tensors.backend
        self._layers = layers or range(len(decoder.blocks))
        self._is_last = self._layers.stop == len(decoder.blocks)
        sizes = pages, PAGE_SIZE, decoder.sizes.kv_heads, decoder.sizes.head_dim
        self._caches = [backend.factory.kv_cache(*sizes, cache_dtype) for _ in self._layers]
        self._bias: TensorLike | None = None
        if unused:
            bias = np.where(np.isin(np.arange(self._choices), list(unused)), -np.inf, 0)
            self._bias = backend.factory.from_numpy(bias, decoder.tensors.dtype)
        self._graphs: CompiledFunction[..., TensorLike] | None = None
        if backend.capabilities().supports_graphs:
            self._graphs = backend.compile(self._forward, _MOST_GRAPHS)

    def close(self) -> None:
        self._caches, self._bias = [], None
        if self._graphs is not None:
            self._graphs.close()

    @deferred_checks()
    def draw(
        self, step: Step, stream: TensorLike | None = None, *, may_capture: bool = True
    ) -> Draws:
        """Run a whole model's step, or with the `stream` of the part before, its last part."""
        forward = self._function_for(step.shape) if may_capture else self._forward
        upload = self._backend.factory.from_numpy
        integers, reals = upload(step.integers), upload(step.reals)
        if step.extras is None:
            return Draws(forward(step.shape, integers, reals, stream).tolist())
        # Extras vary too much for the graph, and are only a few ops.
        logits = forward(step.shape, integers, None, stream)
        return self._draw_with(step.extras, logits, unpack(integers, step.shape)[1], reals)

    @deferred_checks()
    def pass_on(self, step: Step, stream: TensorLike | None = None) -> TensorLike:
        """Run an earlier part of a split model, and give the stream for the next."""
        integers = self._backend.factory.from_numpy(step.integers)
        return self._function_for(step.shape)(step.shape, integers, None, stream)

    @deferred_checks()
    def logits(self, ids: Sequence[int], start: int, end: int) -> NDArray[np.float32]:
        """After each of `ids[start:end]`, for a sequence that has all the pages to itself."""
        upload, count = self._backend.factory.from_numpy, end - start
        columns = [ids[start:end], [0] * count, range(start, end), [len(ids)] * count]
        tokens, table = upload(columns, "int64"), upload([range(self._caches[0].pages)], "int64")
        batch = Batch(tokens[0], tokens[1], tokens[2], tokens[3], table)
        return np.asarray(self._decoder.forward(batch, self._caches).to_numpy(), np.float32)

    def _function_for(self, shape: Shape) -> Callable[..., TensorLike]:
        return self._graphs if self._graphs is not None and shape.recurs else self._forward

    def _forward(
        self, shape: Shape, integers: TensorLike, reals: TensorLike | None, x: TensorLike | None
    ) -> TensorLike:
        """The drawn tokens, or without `reals` the logits, or before the last layer the stream."""
        decoder = self._decoder
        tokens, draws, table = unpack(integers, shape)
        wanted = draws[0] if shape.draws < shape.tokens else None
        batch = Batch(tokens[0], tokens[1], tokens[2], tokens[3], table, wanted)
        x = decoder.embed(batch) if x is None else x
        x = decoder.run_blocks(x, batch, self._caches, self._layers.start)
        if not self._is_last:
            return x
        logits = decoder.logits(x)[:, : self._choices]
        logits = logits if self._bias is None else logits + self._bias
        return logits if reals is None else self._sample(logits, draws, reals)

    def _sample(
        self, logits: TensorLike, draws: TensorLike, reals: TensorLike, **extras: Any
    ) -> TensorLike:
        return self._backend.ops.sample(
            logits,
            seeds=draws[1],
            positions=draws[2],
            top_k=draws[3],
            temperature=reals[:, 0],
            top_p=reals[:, 1],
            min_p=reals[:, 2],
            **extras,
        )

    def _draw_with(
        self, extras: Extras, logits: TensorLike, draws: TensorLike, reals: TensorLike
    ) -> Draws:
        upload, penalized = self._backend.factory.from_numpy, logits
        settings: dict[str, TensorLike] = {}
        if extras.seen is not None:
            penalized = self._penalize_repeats(logits, extras.seen, extras.penalties[:, :1])
        if extras.replied is not None:
            settings["history"] = upload(extras.replied)
            settings["frequency_penalty"] = upload(extras.penalties[:, 1])
            settings["presence_penalty"] = upload(extras.penalties[:, 2])
        if extras.allowed is not None:
            settings["allowed"] = upload(extras.allowed)
        tokens = self._sample(penalized, draws, reals, **settings)
        if extras.alternatives is None:
            return Draws(tokens.tolist())
        logprobs = self._logprobs(logits, tokens, extras.alternatives)
        return Draws([each.token for each in logprobs], logprobs)

    def _penalize_repeats(
        self, logits: TensorLike, seen: NDArray[np.int64], penalties: NDArray[np.float32]
    ) -> TensorLike:
        """`sample` has one history for all its penalties, but only this one covers the prompt."""
        ops, upload = self._backend.ops, self._backend.factory.from_numpy
        # Padding, and ids that are never drawn, go to a spare column.
        ids = upload(np.where((seen >= 0) & (seen < self._choices), seen, self._choices))
        spare = self._backend.factory.zeros((len(logits), 1))
        logits = ops.concat([logits.to_dtype("float32"), spare], axis=1)
        values, penalty = ops.take_along_axis(logits, ids, axis=1), upload(penalties)
        lowered = ops.where(values > 0, values / penalty, values * penalty)
        return ops.scatter(logits, 1, ids, lowered)[:, :-1]

    def _logprobs(self, logits: TensorLike, tokens: TensorLike, alternatives: int) -> list[Logprob]:
        ops = self._backend.ops
        logprobs = ops.log_softmax(logits.to_dtype("float32"))
        drawn = tokens.reshape((-1, 1))
        own = ops.take_along_axis(logprobs, drawn, axis=1)
        best, best_ids = ops.top_k(logprobs, min(alternatives, self._choices))
        # Each read waits for the device, so the drawn token goes in front of its alternatives.
        ids = ops.concat([drawn.to_dtype(best_ids.dtype), best_ids], axis=1).tolist()
        values = ops.concat([own, best], axis=1).tolist()
        rows = (list(zip(*row, strict=True)) for row in zip(ids, values, strict=True))
        return [Logprob(*chosen, others) for chosen, *others in rows]
