"""`treadle bench MODEL.onnx`: time a model on inputs that are made up to fit it."""

import argparse
import statistics
import time
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from treadle.cli.text import print_table, printable
from treadle.core.sizes import readable
from treadle.models.onnx import OnnxModel, TensorSpec
from treadle_interfaces import ComputeBackend, InvalidArgumentError

_USUAL_BATCH, _USUAL_LENGTH = 1, 128
_LEAST_RUNS, _LEAST_SECONDS = 5, 1.0


def _shapes(inputs: Mapping[str, TensorSpec], sizes: dict[str, int]) -> dict[str, list[int]]:
    names = {size for spec in inputs.values() for size in spec.shape or () if isinstance(size, str)}
    if unknown := sorted(set(sizes) - names):
        known = f"It has: {', '.join(sorted(names))}" if names else "It has no named axes"
        raise InvalidArgumentError(f"the model has no axis {', '.join(unknown)}. {known}")
    shapes: dict[str, list[int]] = {}
    for name, spec in inputs.items():
        if spec.shape is None:
            raise InvalidArgumentError(f"the model does not say how many axes {name!r} has")
        shapes[name] = []
        for axis, size in enumerate(spec.shape):
            usual = _USUAL_LENGTH if axis else _USUAL_BATCH
            if not isinstance(size, int):
                size = usual if size is None else sizes.setdefault(size, usual)
            shapes[name].append(size)
    return shapes


def _made_up(inputs: Mapping[str, TensorSpec], sizes: dict[str, int], room: int) -> dict[str, Any]:
    """Floats from 0 to 1, and otherwise ones, which suit ids and masks alike."""
    shapes, generator, arrays = _shapes(inputs, sizes), np.random.default_rng(0), {}
    nbytes = sum(prod(shapes[name]) * spec.dtype.itemsize for name, spec in inputs.items())
    if nbytes > room:
        raise InvalidArgumentError(
            f"the inputs would take {readable(nbytes)}, but {readable(room)} is free"
        )
    for name, (dtype, _) in inputs.items():
        shape = shapes[name]
        values = generator.random(shape, np.float32) if dtype.is_float else np.ones(shape, bool)
        arrays[name] = values.astype(dtype.numpy)
    return arrays


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"


async def run(backend: ComputeBackend, options: argparse.Namespace) -> None:
    unloaded = OnnxModel(
        backend, options.model, quantize=options.quantize, dtype=options.dtype, warm=False
    )
    start = time.perf_counter()
    async with unloaded as model:
        loading = time.perf_counter() - start
        inputs = _made_up(model.inputs, dict(options.size), backend.memory.info().free)
        print(printable(f"{options.model} on {backend.name}, {backend.device_name}"))
        print_table(
            (name, TensorSpec(model.inputs[name].dtype, x.shape)) for name, x in inputs.items()
        )

        async def seconds() -> float:
            start = time.perf_counter()
            await model.run(inputs)
            return time.perf_counter() - start

        first, second, times = await seconds(), await seconds(), [await seconds()]
        end = time.perf_counter() + _LEAST_SECONDS
        while len(times) < _LEAST_RUNS or time.perf_counter() < end:
            times.append(await seconds())
        print()
        print_table(
            [
                ("loading", _duration(loading)),
                ("first run", _duration(first)),
                ("second run, which captures", _duration(second)),
                (f"median of the next {len(times):,}", _duration(statistics.median(times))),
                ("memory in use", readable(backend.memory.info().used)),
            ]
        )
