"""A model from an ONNX file."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from os import PathLike
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import anyio
import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle import (
    ComputeBackend,
    DTypeLike,
    InvalidArgumentError,
    NotInitializedError,
    OutOfMemoryError,
    QuantLike,
    UnsupportedError,
)
from treadle.models.onnx.contract import Context
from treadle.models.onnx.files import OnnxFile
from treadle.models.onnx.importing import Imported, import_model
from treadle.models.onnx.program import Program
from treadle.models.onnx.rewrites import optimize, precision
from treadle.models.onnx.signature import TensorSpec, checked, clashing_axis, shape_of_one
from treadle.models.onnx.weights import Weights
from treadle.models.threads import in_thread


class _Loaded(NamedTuple):
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    program: Program


class OnnxModel(anyio.AsyncContextManagerMixin):
    """Entering loads `source`, an ONNX file's path or Hub name, and leaving frees it.

    It computes as the file says, unless `dtype` or `quantize` asks for faster products. A model
    that needs what Treadle lacks is refused on entering, with all of that listed. What describes
    the model is known only inside `async with`.

    With `warm`, entering also compiles for a batch of one, if the file fixes every other axis.
    """

    def __init__(
        self,
        backend: ComputeBackend,
        source: str | PathLike[str],
        *,
        quantize: QuantLike | None = None,
        dtype: DTypeLike | None = None,
        warm: bool = True,
        progress: bool = True,
    ) -> None:
        self.backend = backend
        self._source, self._warm, self._progress = source, warm, progress
        self._quantize, self._dtype = precision.parse(quantize, dtype)
        self._state: _Loaded | None = None

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        weights = Weights(self.backend)
        try:
            self._state = await self._load(weights)
            if self._warm:
                # Zeros may not suit the model. That is no reason to refuse the inputs that do.
                with suppress(InvalidArgumentError, OutOfMemoryError, UnsupportedError):
                    await self.backend.run(self._warm_up)
            yield self
        finally:
            if self._state is not None:
                self._state.program.close()
            self._state = None
            weights.close()

    def _import(self) -> Imported:
        return import_model(OnnxFile(self._source, self._progress))

    async def _load(self, weights: Weights) -> _Loaded:
        """The file's own copy of the weights is freed when this returns."""
        model = await in_thread(self._import)
        await in_thread(weights.check_room, model.graph)
        await in_thread(optimize, model.graph, self.backend, self._quantize, self._dtype)
        constants = await in_thread(weights.store, model.graph)
        program = await in_thread(Program, self.backend, model.graph, constants)
        return _Loaded(MappingProxyType(model.inputs), MappingProxyType(model.outputs), program)

    @property
    def _loaded(self) -> _Loaded:
        if self._state is None:
            raise NotInitializedError("OnnxModel: it is not loaded. Use it inside `async with`")
        return self._state

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """Each input's dtype and shape, by its name."""
        return self._loaded.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Each output's dtype and shape, by its name."""
        return self._loaded.outputs

    @property
    def graph(self) -> str:
        """The steps of the graph that last ran. Shapes get a graph when they come a second time."""
        return str(self._loaded.program)

    async def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Every output, by its name. Cancelling stops the work."""
        return await self.backend.run(self._run, checked(inputs, self.inputs))

    def __call__(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """As `run`, for a job of a scheduler or of `backend.run`, which cannot await. It blocks."""
        return self._run(checked(inputs, self.inputs))

    def _run(self, arrays: list[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        inputs, outputs, program = self._loaded
        on = Context(self.backend.ops, self.backend.factory, may_read=True)
        try:
            results = program([on.tensor(array) for array in arrays])
        except InvalidArgumentError as error:
            if clash := clashing_axis(arrays, inputs):
                raise type(error)(f"run: {clash}. {error}") from error
            raise
        return {
            name: result.copy() if isinstance(result, np.ndarray) else on.read(result)
            for name, result in zip(outputs, results, strict=True)
        }

    def _warm_up(self) -> None:
        zeros = []
        for spec in self.inputs.values():
            if (shape := shape_of_one(spec)) is None:
                return
            zeros.append(self.backend.factory.zeros(shape, spec.dtype))
        self._loaded.program.warm_up(zeros)
