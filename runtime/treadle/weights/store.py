"""The weight store of every backend."""

import re
import threading
import traceback
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from inspect import iscoroutinefunction
from math import prod
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import ArrayLike

from treadle import quant
from treadle.core import arrays
from treadle.core.jobs import Job, JobThread, current
from treadle.core.layout import Layout, QuantLayout, Shape, dense, integers, quantized
from treadle.core.process import Resident
from treadle.core.sizes import aligned
from treadle.engine.state import DeviceState
from treadle.quant.form import Bytes
from treadle.tensors.tensor import PackedMatrix, Quantized, Tensor
from treadle.weights.inspection import local_header
from treadle.weights.lookups import Lookups
from treadle_interfaces import (
    DataType,
    DTypeError,
    InvalidArgumentError,
    JobCancelledError,
    LoadProgress,
    QuantLike,
    QuantType,
    Recipe,
    ShapeError,
    WeightNotFoundError,
)

if TYPE_CHECKING:
    from treadle.weights.plan import Plan

_WIDENED = {"int16": DataType.INT32, "uint16": DataType.INT32, "uint64": DataType.INT64}
_MAX_SUGGESTED = 2000
"""How many names to search for a near miss. Each takes tens of microseconds."""

StoredWeight: TypeAlias = Tensor | Quantized | PackedMatrix
Progress: TypeAlias = Callable[[LoadProgress], object]


class Store(Resident, Mapping[str, Any]):
    """Implements `WeightStore`. Any thread may use it, and iterating goes over a snapshot."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, state: DeviceState, loader: JobThread) -> None:
        super().__init__()
        self._state, self._loader = state, loader
        self._weights: dict[str, StoredWeight] = {}
        self._lookups: dict[Job, Lookups] = {}
        self.changes = 0
        """Counts them, so that a graph knows when to look at its weights again."""
        self.listeners: list[Callable[[], None]] = []
        """Called after each change, on the thread that made it."""
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    @contextmanager
    def noting_lookups(self) -> Iterator[Lookups]:
        """Those that this thread's job makes within the block."""
        job = current.job
        try:
            yield self._lookups.setdefault(job, Lookups())
        finally:
            self._lookups.pop(job, None)

    def snapshot(self) -> dict[str, StoredWeight]:
        """This is not noted as a lookup."""
        return self._weights.copy()

    def _find(self, name: Any) -> StoredWeight | None:
        weight = self._weights.get(name)
        if self._lookups and (lookups := self._lookups.get(current.job)) is not None:
            lookups.note(name, weight)
        return weight

    def _all(self) -> dict[str, StoredWeight]:
        weights = self.snapshot()
        if (lookups := self._lookups.get(current.job)) is not None:
            lookups.note_all(weights)
        return weights

    def _changed(self) -> None:
        self.changes += 1
        for listener in self.listeners:
            listener()

    def __getitem__(self, name: str) -> Any:
        if (weight := self._find(name)) is None:
            raise self._not_found(name)
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        weight = self._find(name)
        return default if weight is None else weight

    def values(self) -> ValuesView[Any]:
        return self._all().values()

    def items(self) -> ItemsView[str, Any]:
        return self._all().items()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} weights on {self._state.device}>"

    def remove(self, name: str) -> None:
        if self._weights.pop(name, None) is None:
            raise self._not_found(name)
        self._changed()

    def clear(self) -> None:
        with self._lock:
            self._weights.clear()
        self._changed()

    def put(
        self, name: str, array: ArrayLike, quantize: QuantLike | None = None, replace: bool = False
    ) -> Any:
        array, _ = arrays.as_array("put", array, DataType.FLOAT32)
        with self._staging("put", replace) as staged:
            if quantize is None:
                _, dtype = arrays.as_array("put", array, _WIDENED.get(array.dtype.name))
                self._reserve("put", {name: dense(array.shape, dtype)}, replace, staged)
                self._state.engine.upload(staged[name], array)
            else:
                layout = _block_layout("put", name, array.shape, quant.encodable(quantize))
                self._reserve("put", {name: layout}, replace, staged)
                self._upload_blocks(staged[name], quant.quantize(array, layout.qtype, repr(name)))
            return staged[name]

    def put_quantized(
        self,
        name: str,
        data: quant.BytesLike,
        qtype: QuantLike,
        shape: Sequence[int],
        replace: bool = False,
    ) -> Any:
        what = "put_quantized"
        layout = _block_layout(what, name, integers(what, "shape", shape), QuantType.parse(qtype))
        raw = quant.as_bytes(what, data)
        nbytes = prod(layout.shape[:-1]) * quant.row_nbytes(layout.qtype, layout.shape[-1])
        if raw.size != nbytes:
            raise ShapeError(f"{what}: {name!r} is {layout}, or {nbytes} bytes, but got {raw.size}")
        with self._staging(what, replace) as staged:
            self._reserve(what, {name: layout}, replace, staged)
            self._upload_blocks(staged[name], raw)
            return staged[name]

    def pack(self, name: str) -> Any:
        weight, engine = self[name], self._state.engine
        is_matrix = isinstance(weight, Tensor) and weight.ndim == 2 and weight.dtype.is_float
        layout = engine.matrix_packing(weight.layout) if is_matrix and weight.size else None
        if layout is None:
            return weight
        with self._staging("pack", replace=True) as staged:
            copy = self._state.packed_copy("pack", weight, layout)
            staged[name] = PackedMatrix(layout, copy.buffer, copy.address)
            return staged[name]

    async def load(
        self,
        path: str | PathLike[str],
        prefix: str = "",
        *,
        quantize: QuantLike | None = None,
        progress: Progress | None = None,
        replace: bool = False,
        only: Iterable[str] | None = None,
        recipes: Mapping[str, Recipe] | None = None,
    ) -> dict[str, Any]:
        if isinstance(only, str):
            raise DTypeError(f"load: only takes a list of names, got the string {only!r}")
        if recipes is not None and (only is not None or quantize is not None):
            raise InvalidArgumentError(
                "load: recipes cannot be combined with only or quantize. Only the recipes' weights "
                "are loaded, and each Recipe has its own quantize"
            )
        qtype = None if quantize is None else quant.encodable(quantize)
        _check_prefix(prefix, qtype)
        if progress is not None and (not callable(progress) or iscoroutinefunction(progress)):
            raise InvalidArgumentError(f"load: progress must be a plain function, got {progress!r}")

        def read() -> dict[str, Any]:
            from treadle.weights.plan import plain_recipes, plan_weights

            entries, metadata = local_header(path)
            chosen = plain_recipes(entries, qtype, only) if recipes is None else recipes
            self._fill(plan_weights(entries, chosen, prefix), progress, replace, staged)
            return metadata

        # The task commits, and not the loader, so that no cancellation can arrive after the commit.
        with self._staging("load", replace) as staged:
            return await self._loader.call(read)

    def _fill(
        self,
        plans: Sequence["Plan"],
        progress: Progress | None,
        replace: bool,
        staged: dict[str, Any],
    ) -> None:
        from treadle.weights.transfer import transfer

        layouts = {plan.name: plan.layout for plan in plans}
        self._reserve("load", layouts, replace, staged)
        transfer(self._state.engine, plans, staged, progress)
        for layout in dict.fromkeys(layouts.values()):
            current.job.checkpoint()
            self._state.engine.warm(layout)

    @contextmanager
    def _staging(self, what: str, replace: bool) -> Iterator[dict[str, Any]]:
        """Weights that join the store together on leaving, or after an error are freed at once."""
        state = self._state
        state.require_ready(what)
        opened_with = state.capabilities  # Each `initialize` makes its own.
        staged: dict[str, Any] = {}
        try:
            with state.watching():
                yield staged
            with self._lock:
                state.require_ready(what)
                if state.capabilities is not opened_with:
                    raise JobCancelledError(f"{what}: the backend was shut down meanwhile")
                self._check_names(what, staged, replace)
                for name in staged:
                    staged[name].buffer.readonly = True
                self._weights.update(staged)
            self._changed()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            staged.clear()

    def _reserve(
        self,
        what: str,
        layouts: Mapping[str, Layout | QuantLayout],
        replace: bool,
        staged: dict[str, Any],
    ) -> None:
        """Refuse whatever can be foreseen to fail, and only then allocate."""
        state = self._state
        self._check_names(what, layouts, replace)
        for name, layout in layouts.items():
            state.check_layout(f"{what} {name!r}", layout)
        state.pool.require(what, sum(map(self._reserved_nbytes, layouts.values())))
        for name, layout in layouts.items():
            staged[name] = self._allocate(what, name, layout)

    def _reserved_nbytes(self, layout: Layout | QuantLayout) -> int:
        return aligned(self._state.stored_nbytes(layout) or 1)

    def _allocate(self, what: str, name: str, layout: Layout | QuantLayout) -> StoredWeight:
        buffer = self._state.reserve(what, layout, lasting=True)
        buffer.label = name
        if isinstance(layout, QuantLayout):
            return Quantized(layout, buffer, buffer.block.address)
        return self._state.engine.tensor_type(layout, buffer, buffer.block.address)

    def _upload_blocks(self, weight: Quantized, raw: Bytes) -> None:
        if raw.size:
            matrices = weight.matrices()
            stack = raw.reshape(len(matrices), weight.shape[-2], -1)
            for matrix, blocks in zip(matrices, stack, strict=True):
                self._state.engine.upload_blocks(matrix, 0, blocks)

    def _check_names(self, what: str, names: Iterable[str], replace: bool) -> None:
        for name in names:
            if not isinstance(name, str):
                raise DTypeError(f"{what}: a weight's name must be a string, got {name!r:.80}")
            if name in self._weights and not replace:
                other = "a prefix" if what == "load" else "another name"
                raise InvalidArgumentError(
                    f"{what}: the name {name!r} is in use. Pass {other}, or replace=True"
                )

    def _not_found(self, name: object) -> WeightNotFoundError:
        from difflib import get_close_matches

        close = get_close_matches(str(name), list(self)[:_MAX_SUGGESTED], n=1)
        hint = f". Did you mean {close[0]!r}?" if close else ""
        return WeightNotFoundError(f"none of the {len(self)} weights is named {name!r}{hint}")


def _block_layout(what: str, name: str, shape: Shape, qtype: QuantType) -> QuantLayout:
    try:
        if len(shape) < 2:
            raise ShapeError(f"{qtype} holds matrices, or stacks of them")
        dense(shape, DataType.UINT8)
        quant.row_nbytes(qtype, shape[-1])
    except ShapeError as error:
        raise ShapeError(f"{what}: {name!r} has shape {shape}, but {error}") from None
    return quantized(shape, qtype)


def _check_prefix(prefix: str, quantize: QuantType | None) -> None:
    """`load`'s second argument is easily taken for what other libraries' loaders have there."""
    if not isinstance(prefix, str):
        raise DTypeError(f"load: the prefix must be a string, got {prefix!r}")
    name = prefix.upper()
    is_format = name in QuantType.__members__ or re.fullmatch(r"Q\d_K_[SML]", name)
    if is_format and quantize is None:
        cure = f"Did you mean quantize={prefix!r}?"
    elif name in DataType.__members__ or re.fullmatch(r"(F|FP|BF)(16|32)", name):
        cure = "Weights keep the file's type, unless you pass quantize=."
    elif re.fullmatch(r"CPU|CUDA(:\d+)?", name):
        cure = "Weights go to this backend's own device."
    else:
        return
    raise InvalidArgumentError(
        f"load: the second argument is a prefix for the weights' names, but got {prefix!r}. "
        f"{cure} If it is a prefix, write {prefix + '.'!r}"
    )
