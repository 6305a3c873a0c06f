"""The ops that every backend offers, with one protocol for each group."""

from typing import Protocol, runtime_checkable

from treadle_interfaces.ops.arithmetic import ArithmeticOps
from treadle_interfaces.ops.attention import AttentionOps
from treadle_interfaces.ops.choice import ChoiceOps
from treadle_interfaces.ops.elementwise import ElementwiseOps
from treadle_interfaces.ops.placing import PlacingOps
from treadle_interfaces.ops.products import ProductOps
from treadle_interfaces.ops.reductions import ReductionOps
from treadle_interfaces.ops.rows import RowOps
from treadle_interfaces.ops.shapes import ShapeOps
from treadle_interfaces.ops.transcendental import TranscendentalOps
from treadle_interfaces.ops.vision import VisionOps


@runtime_checkable
class TensorOps(
    AttentionOps,
    ChoiceOps,
    ElementwiseOps,
    PlacingOps,
    ProductOps,
    ReductionOps,
    RowOps,
    ShapeOps,
    VisionOps,
    ArithmeticOps,
    TranscendentalOps,
    Protocol,
):
    """Ops with NumPy's broadcasting and axis names.

    In elementwise ops, `concat` and `stack`, floats promote with floats and integers with integers.
    Other operands have one dtype, except that Python scalars adapt, indices are any integer type,
    and weights and caches may be any float type. The result follows `x`. Floats are computed in
    float32 or wider. NaN propagates and ranks highest, and ties go to the lowest index.
    """
