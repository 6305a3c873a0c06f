"""`arange`."""

from typing import Any

from treadle.cpu.kernels.table import lowers
from treadle.cpu.plan import Plan, Split, part
from treadle.cpu.vector import LANES, Pointer, Tile, lane_numbers, primitive, store
from treadle.engine.planning import Ref
from treadle_interfaces import Scalar


@primitive
def _numbers_from(first: int, like: Tile) -> Tile:
    return lane_numbers().to(like.kind) + first


def count_up(chunk: int, split: Split, start: Any, step: Any, out: Pointer) -> None:
    own = part(split, chunk)
    for i in range(own.start, own.stop, LANES):
        store(out + i, _numbers_from(i, step) * step + start, own.stop - i)


@lowers("arange")
def arange(plan: Plan, out: Ref, start: Scalar, step: Scalar, **_: object) -> None:
    plan.over(count_up, out.layout.size, 0.3, start, step, out)
