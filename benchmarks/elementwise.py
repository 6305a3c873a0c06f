"""The Array API's elementwise functions, against NumPy's and PyTorch's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.peers import as_array, cpu_backend, pytorch

_OPERANDS = {
    "sin cos tan atan sinh cosh asinh expm1 erf sigmoid softplus floor round sign isnan": "x",
    "asin atanh": "unit",
    "log2 log1p rsqrt acosh": "positive",
    "atan2 hypot logaddexp remainder floor_divide copysign nextafter": "x y",
    "pow": "positive x",
    "bitwise_xor bitwise_left_shift floor_divide": "integers counts",
}


def _rows(setting: Setting, shape: tuple[int, int], target: str, least: float) -> Iterator[Row]:
    torch, random = pytorch(setting.threads), setting.generator
    x, y = random.standard_normal((2, *shape), np.float32)
    arrays = {"x": x, "y": y, "unit": np.tanh(x / 2), "positive": abs(x) + 1}
    arrays["integers"] = random.integers(-9999, 9999, shape, np.int32)
    arrays["counts"] = random.integers(1, 9, shape, np.int32)
    with cpu_backend(setting.threads) as backend:
        for names, operands in _OPERANDS.items():
            inputs = [arrays[name] for name in operands.split()]
            tensors = list(map(backend.factory.from_numpy, inputs))
            for name in names.split():
                theirs = getattr(torch, name, None) or getattr(torch.nn.functional, name)
                contenders: dict[str, Any] = {
                    OURS: partial(getattr(backend.ops, name), *tensors),
                    "pytorch": partial(theirs, *map(torch.from_numpy, inputs)),
                }
                if hasattr(np, name):
                    contenders["numpy"] = partial(getattr(np, name), *inputs)
                check(name, as_array(contenders[OURS]()), as_array(contenders["pytorch"]()), 1e-5)
                job = f"{name} {inputs[0].dtype} {shape[0]} x {shape[1]}"
                yield Row(job, race(contenders, min(setting.rounds, 5), least), target=target)


def run(setting: Setting) -> Iterator[Row]:
    rows, width = setting.generator.integers(1000, 1500, 2).tolist()
    yield from _rows(setting, (rows, width), "0.8x", 0.01)
    yield from _rows(setting, (1, int(setting.generator.integers(32, 96))), "5 us", 0.002)
