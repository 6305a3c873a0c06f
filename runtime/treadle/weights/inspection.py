"""Looking at a model before loading it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle import quant
from treadle.core.layout import Layout, QuantLayout
from treadle.core.sizes import aligned
from treadle.quant.rewiring import way_back
from treadle.weights.filesystem import FileSystem
from treadle_interfaces import DataType, QuantLike, QuantType, Recipe

if TYPE_CHECKING:
    from treadle.weights.file import Entry, Header


@dataclass(frozen=True)
class TensorInfo:
    """One tensor, as it is in its file and as it would be in the store."""

    shape: tuple[int, ...]
    file: Path
    file_type: str
    """As the file spells it, such as "BF16" or "Q4_K"."""
    file_nbytes: int
    loads_as: DataType | QuantType
    memory: int
    """An estimate in bytes. A backend may pad a quantized matrix by a few rows."""


@dataclass(frozen=True)
class ModelInfo:
    """What `weights.load` would store and return."""

    tensors: dict[str, TensorInfo] = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)
    parameters: int
    file_nbytes: int
    memory: int
    _path: str = field(default="", repr=False, compare=False)
    _entries: Sequence["Entry"] = field(default=(), repr=False, compare=False)

    def __fspath__(self) -> str:
        """It stands for its path, so `weights.load` takes it, and parses no header again."""
        return self._path

    def planned(self, recipes: Mapping[str, Recipe]) -> "ModelInfo":
        """What `weights.load` would store with these recipes. It raises what that would."""
        return _describe(self._path, self._entries, self.metadata, recipes)


def inspect(
    path: str | os.PathLike[str],
    quantize: QuantLike | None = None,
    *,
    filesystem: FileSystem | None = None,
) -> ModelInfo:
    """Describe anything that `weights.load` takes, from its headers alone.

    It blocks while it reads them, and raises what `load` would for a damaged or incomplete model.
    """
    from treadle.weights.model import read_model
    from treadle.weights.plan import plain_recipes

    qtype = None if quantize is None else quant.encodable(quantize)
    entries, metadata = read_model(path, filesystem)
    return _describe(os.fsdecode(path), entries, metadata, plain_recipes(entries, qtype))


def local_header(path: str | os.PathLike[str]) -> "Header":
    """The header of a model on disk. That of a large vocabulary is slow to parse, so is reused."""
    from treadle.weights.file import Header, RemoteFile
    from treadle.weights.model import read_model

    entries = list(path._entries) if isinstance(path, ModelInfo) else []
    if isinstance(path, ModelInfo) and entries and not isinstance(entries[0].file, RemoteFile):
        return Header(entries, path.metadata)
    return read_model(path)


def _describe(
    path: str, entries: Sequence["Entry"], metadata: dict[str, Any], recipes: Mapping[str, Recipe]
) -> ModelInfo:
    from treadle.weights.plan import plan_weights

    tensors = {}
    for plan in plan_weights(entries, recipes):
        layout, entry = plan.layout, plan.parts[0].entry
        tensors[plan.name] = TensorInfo(
            shape=layout.shape,
            file=entry.file.path,
            file_type=entry.kind.name,
            file_nbytes=plan.file_nbytes,
            loads_as=layout.dtype if isinstance(layout, Layout) else layout.qtype,
            memory=aligned(_estimate(layout)),
        )
    return ModelInfo(
        tensors,
        metadata,
        parameters=sum(prod(tensor.shape) for tensor in tensors.values()),
        file_nbytes=sum(tensor.file_nbytes for tensor in tensors.values()),
        memory=sum(tensor.memory for tensor in tensors.values()),
        _path=path,
        _entries=entries,
    )


def _estimate(layout: Layout | QuantLayout) -> int:
    if isinstance(layout, Layout):
        return layout.nbytes
    format = quant.FORMATS[layout.qtype]
    *leading, length = layout.shape
    kept = 0 if way_back(format) else quant.row_nbytes(layout.qtype, length)
    return prod(leading) * (format.form.row_nbytes(length) + kept)
