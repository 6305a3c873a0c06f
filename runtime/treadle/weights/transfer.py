"""Moving weights from their files to a device, in pieces, on a few threads."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from io import BufferedReader

import numpy as np

from treadle import quant
from treadle.core.jobs import Job, current
from treadle.core.layout import Layout, dense
from treadle.core.process import cpu_quota
from treadle.engine import BLOCK_ROWS, Engine
from treadle.quant.encoders import PIECE
from treadle.quant.form import Bytes
from treadle.tensors.tensor import Quantized, Tensor
from treadle.weights.plan import Plan
from treadle.weights.rows import Matrix
from treadle_interfaces import DataType, LoadProgress, QuantType

_MAX_THREADS = 8
_WORKING_BYTES = 320 << 20
"""For all threads together. Very long rows make large pieces, and then fewer threads run."""
_PIECE_WEIGHTS = 1 << 20
_TRANSPOSED_PIECE_WEIGHTS = 1 << 22
"""Larger, since each such piece takes a pass over the whole matrix in the file."""


def transfer(
    engine: Engine,
    plans: Sequence[Plan],
    weights: Mapping[str, Tensor | Quantized],
    progress: Callable[[LoadProgress], object] | None,
) -> None:
    """Fill each weight by its plan. Once this returns or raises, no thread touches them."""
    largest = max(map(_working_nbytes, plans), default=1)
    threads = max(1, min(cpu_quota(), _MAX_THREADS, _WORKING_BYTES // largest))
    done, total = 0, sum(plan.file_nbytes for plan in plans)
    pending: deque[Future[None] | Plan] = deque()  # A plan follows the last of its pieces.

    def settle(allowed: int) -> None:
        nonlocal done
        while len(pending) > allowed:
            item = pending.popleft()
            if isinstance(item, Future):
                item.result()
            elif progress is not None:
                done += item.file_nbytes
                progress(LoadProgress(item.name, done, total))

    pool = ThreadPoolExecutor(threads, "treadle-load", _join, (current.job,))
    try:
        for plan in plans:
            for move in _moves(engine, plan, weights[plan.name]):
                pending.append(pool.submit(move))
                # Queue only a few, since the interpreter would run them all before exiting.
                settle(6 * threads)
            pending.append(plan)
        settle(0)
    finally:
        pool.shutdown(cancel_futures=True)
        pending.clear()


def _join(job: Job) -> None:
    current.job = job


def _moves(engine: Engine, plan: Plan, weight: Tensor | Quantized) -> Iterator[Callable[[], None]]:
    """A function for each piece of a weight, which reads and stores it."""
    if 0 in weight.shape:
        return
    sources = (Matrix(plan, part, at) for part in plan.parts for at in range(plan.grid.matrices))
    height, step = len(plan.rows), _piece_rows(plan)
    if isinstance(weight, Tensor):
        for at, source in enumerate(sources):
            for row in range(0, height, step):
                start = (at * height + row) * plan.row_length
                rows = plan.rows[row : row + step]
                yield partial(_move_values, engine, source, rows, weight, start)
    else:
        for source, matrix in zip(sources, weight.matrices(), strict=True):
            for row in range(0, height, step):
                rows = plan.rows[row : row + step]
                yield partial(_move_blocks, engine, source, rows, matrix, row)


def _piece_rows(plan: Plan) -> int:
    weights = _TRANSPOSED_PIECE_WEIGHTS if plan.transpose else _PIECE_WEIGHTS
    unit = 1 if isinstance(plan.layout, Layout) else BLOCK_ROWS
    return unit * max(1, weights // (unit * plan.row_length or 1))


def _working_nbytes(plan: Plan) -> int:
    """About the most host memory that one piece takes."""
    weights = min(_piece_rows(plan), len(plan.rows)) * plan.row_length
    floats = min(weights, _TRANSPOSED_PIECE_WEIGHTS if plan.transpose else _PIECE_WEIGHTS)
    # Two copies of the blocks, at about a byte a weight. Then floats: as read, scaled and stored.
    return max(1, 2 * weights + 12 * floats)


def _move_values(engine: Engine, source: Matrix, rows: range, target: Tensor, start: int) -> None:
    with source.part.entry.file.open() as stream:
        # As bytes, so that bfloat16 needs no NumPy type.
        data = source.values(stream, rows, target.dtype).view(np.uint8)
    window = target.alias(dense(data.shape, DataType.UINT8), start * target.dtype.itemsize)
    engine.upload(window, data)


def _move_blocks(
    engine: Engine, source: Matrix, rows: range, target: Quantized, first_row: int
) -> None:
    entry = source.part.entry
    with entry.file.open() as stream:
        if isinstance(entry.kind, QuantType):
            data = source.raw(stream, rows)
        else:
            data = np.concatenate(list(_encoded(stream, source, rows, target.qtype)))
    engine.upload_blocks(target, first_row, data.reshape(len(rows), -1))


def _encoded(
    stream: BufferedReader, source: Matrix, rows: range, qtype: QuantType
) -> Iterator[Bytes]:
    """The rows' blocks, made from a few floats at a time."""
    weights = _TRANSPOSED_PIECE_WEIGHTS if source.plan.transpose else PIECE
    step = max(1, weights // source.plan.row_length)
    for row in range(0, len(rows), step):
        values = source.values(stream, rows[row : row + step], DataType.FLOAT32)
        matrix = values.reshape(-1, source.plan.row_length)
        for piece in quant.encode(matrix, qtype, repr(source.part.entry.name)):
            current.job.checkpoint()
            yield piece
