"""The weight store of every backend."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from treadle import host
from treadle.dispatch import Dispatcher
from treadle.jobs import Worker
from treadle.layout import dense, quantized
from treadle.tensor import Quantized
from treadle_interfaces import QuantType


class Store(Mapping[str, Any]):
    def __init__(self, dispatcher: Dispatcher, loader: Worker) -> None:
        self._dispatcher, self._loader = dispatcher, loader
        self._weights: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def put(self, name: str, array: Any, replace: bool = False) -> Any:
        array, dtype = host.as_array("put", array, None)
        weight = self._dispatcher.new_tensor("put", dense(array.shape, dtype), lasting=True)
        self._dispatcher.engine.upload(weight, array)
        weight.buffer.readonly, weight.buffer.label = True, name
        self._weights[name] = weight
        return weight

    def put_quantized(
        self, name: str, data: Any, qtype: Any, shape: Any, replace: bool = False
    ) -> Quantized:
        layout = quantized(tuple(shape), QuantType.parse(qtype))
        buffer = self._dispatcher.reserve("put_quantized", layout, lasting=True)
        weight = Quantized(layout, buffer, buffer.block.address)
        blocks = np.frombuffer(data, np.uint8).reshape(shape[0], -1)
        self._dispatcher.engine.upload_blocks(weight, 0, blocks)
        buffer.readonly, buffer.label = True, name
        self._weights[name] = weight
        return weight

    def clear(self) -> None:
        self._weights.clear()
