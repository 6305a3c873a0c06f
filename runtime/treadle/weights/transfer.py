"""Moving tensors from their files to a device, in pieces, on a few threads."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from io import BufferedReader
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle import quant
from treadle.core.jobs import Job, current
from treadle.core.layout import Layout, QuantLayout, dense, quantized
from treadle.core.process import cpu_quota
from treadle.engine import BLOCK_ROWS, Engine
from treadle.quant.encoders import PIECE
from treadle.quant.form import Bytes
from treadle.tensors.tensor import Quantized, Tensor
from treadle.weights import types
from treadle.weights.file import Entry
from treadle_interfaces import DataType, LoadProgress, QuantType

_MAX_THREADS = 8
_PIECE_WEIGHTS = 1 << 20


def loaded_layout(entry: Entry, quantize: QuantType | None) -> Layout | QuantLayout:
    """What a file's tensor becomes. Only matrices, and stacks of them, are held in blocks."""
    shape, kind = entry.shape, entry.kind
    has_rows = len(shape) > 1 and entry.nbytes > 0
    if isinstance(kind, QuantType):
        return quantized(shape, kind) if has_rows else dense(shape, DataType.FLOAT32)
    # One row is a vector in disguise, and four axes are a convolution's, which callers reshape.
    if quantize and kind.dtype.is_float and has_rows and shape[-2] > 1 and len(shape) < 4:
        qtype = quant.nearest_format(quantize, shape[-1])
        if qtype is not None:
            return quantized(shape, qtype)
    return dense(shape, kind.dtype)


class _Piece(NamedTuple):
    """`size` consecutive values of a file's tensor, and where they go."""

    entry: Entry
    start: int
    size: int
    target: Tensor | Quantized
    """The whole tensor, or one matrix of a quantized stack."""
    first_row: int = 0


def transfer(
    engine: Engine,
    entries: Sequence[Entry],
    weights: Mapping[str, Tensor | Quantized],
    progress: Callable[[LoadProgress], object] | None,
) -> None:
    """Fill each weight from its entry. Once this returns or raises, no thread touches them."""
    threads = min(cpu_quota(), _MAX_THREADS)
    done, total = 0, sum(entry.nbytes for entry in entries)
    pending: deque[tuple[Entry | None, Future[None]]] = deque()

    def settle(allowed: int) -> None:
        nonlocal done
        while len(pending) > allowed:
            finished, future = pending.popleft()
            future.result()
            if finished is not None and progress is not None:
                done += finished.nbytes
                progress(LoadProgress(finished.name, done, total))

    pool = ThreadPoolExecutor(threads, "treadle-load", _join, (current.job,))
    try:
        for entry in entries:
            for piece in _pieces(entry, weights[entry.name]):
                last = piece.start + piece.size == prod(entry.shape)
                pending.append((entry if last else None, pool.submit(_move, engine, piece)))
                # Queue only a few, since the interpreter would run them all before exiting.
                settle(4 * threads)
        settle(0)
    finally:
        pool.shutdown(cancel_futures=True)
        pending.clear()


def _join(job: Job) -> None:
    current.job = job


def _pieces(entry: Entry, weight: Tensor | Quantized) -> Iterator[_Piece]:
    """At least one, so that an empty tensor is reported too."""
    if isinstance(weight, Tensor):
        for start in range(0, weight.size or 1, _PIECE_WEIGHTS):
            yield _Piece(entry, start, min(_PIECE_WEIGHTS, weight.size - start), weight)
        return
    height, length = weight.shape[-2:]
    step = BLOCK_ROWS * max(1, _PIECE_WEIGHTS // (BLOCK_ROWS * length))
    for at, matrix in enumerate(weight.matrices()):
        for row in range(0, height, step):
            start = (at * height + row) * length
            yield _Piece(entry, start, min(step, height - row) * length, matrix, row)


def _move(engine: Engine, piece: _Piece) -> None:
    entry, start, count, target, first_row = piece
    if not count:
        return
    with entry.file.open() as stream:
        stream.seek(entry.offset + types.nbytes(entry.kind, start))
        if isinstance(target, Tensor):
            data = _read_values(stream, entry, count, target.dtype).view(np.uint8)
        elif isinstance(entry.kind, QuantType):
            data = _read(stream, entry, count)
        else:
            data = _read_and_encode(stream, entry, count, target.qtype)
    if isinstance(target, Tensor):
        # As bytes, so that bfloat16 needs no NumPy type.
        window = target.alias(dense(data.shape, DataType.UINT8), start * target.dtype.itemsize)
        engine.upload(window, data)
    else:
        engine.upload_blocks(target, first_row, data.reshape(count // target.shape[1], -1))


def _read(stream: BufferedReader, entry: Entry, count: int) -> Bytes:
    current.job.checkpoint()
    raw = np.empty(types.nbytes(entry.kind, count), np.uint8)
    if stream.readinto(raw.data) != raw.size:
        raise entry.file.error(f"the file ends within tensor {entry.name!r}")
    return raw


def _read_values(stream: BufferedReader, entry: Entry, count: int, dtype: DataType) -> NDArray[Any]:
    try:
        return types.convert(_read(stream, entry, count), entry.kind, dtype)
    except ArithmeticError:
        raise entry.file.error(
            f"tensor {entry.name!r} holds a value that is too large for {dtype}"
        ) from None


def _read_and_encode(stream: BufferedReader, entry: Entry, count: int, qtype: QuantType) -> Bytes:
    sizes = (min(PIECE, count - at) for at in range(0, count, PIECE))
    parts = (_read_values(stream, entry, size, DataType.FLOAT32) for size in sizes)
    return np.concatenate([quant.encode(part, qtype, repr(entry.name)) for part in parts])
