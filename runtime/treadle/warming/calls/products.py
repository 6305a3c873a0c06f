"""Products and lookups."""

from collections.abc import Iterator

from treadle.core.layout import Layout, QuantLayout, dense, quantized
from treadle.ops import PUBLIC, Call, internal
from treadle.quant import FORMATS
from treadle.warming.choices import SIZES, Choices
from treadle.warming.families import Check, family
from treadle_interfaces import DataType


def weight_matrix(choose: Choices) -> Layout | QuantLayout:
    """Float or quantized."""
    rows, columns = choose.size(), choose.size(256)
    floats = choose.tensor(choose.weight_type(), rows, columns)
    qtype = choose.one_of(None, *choose.types.qtypes)
    if qtype is None:
        return floats
    block = FORMATS[qtype].form.block
    return quantized((rows, max(block, columns - columns % block)), qtype)


def bias_for(choose: Choices, weight: Layout | QuantLayout, *shape: int) -> Layout | None:
    """In the type of the activations or of the weight."""
    own = weight.dtype if isinstance(weight, Layout) else DataType.FLOAT32
    return choose.optional(choose.tensor(choose.float_type(own), *shape))


@family("linear")
def linear(choose: Choices, op: Check) -> Call:
    weight = weight_matrix(choose)
    outputs, inputs = weight.shape
    x = choose.tensor(choose.float_type(), choose.size(), inputs)
    return op(x, weight, bias_for(choose, weight, outputs), precise=choose.flag())


@family("linear")
def expert_linear(choose: Choices, op: Check) -> Call:
    matrix, experts = weight_matrix(choose), choose.size(1, most=8)
    outputs, inputs = matrix.shape
    weight: Layout | QuantLayout
    if isinstance(matrix, QuantLayout):
        weight = quantized((experts, outputs, inputs), matrix.qtype)
    else:
        weight = choose.tensor(matrix.dtype, experts, outputs, inputs)
    ids = choose.indices(choose.size(), choose.size(1, most=2))
    x = choose.tensor(choose.float_type(), *choose.one_of(ids.shape[:1], ids.shape), inputs)
    return op(x, weight, bias_for(choose, weight, experts, outputs), experts=ids)


def plain_products(weight: Layout | QuantLayout) -> Iterator[Call]:
    """The part of `linear`'s family that loading this weight compiles: float32, with no bias.

    Every start pays for planning these, so past the smallest they take only every third size.
    """
    for rows in 1, 2, *SIZES[3::3]:
        x = dense((rows, weight.shape[1]), DataType.FLOAT32)
        yield PUBLIC["linear"].check(x, weight, None, False)


@family("matmul")
def matmul(choose: Choices, op: Check) -> Call:
    dtype, batch = choose.float_type(), choose.one_of((), (3,))
    rows, depth, columns = choose.size(), choose.size(), choose.size()
    a, b = choose.tensor(dtype, *batch, rows, depth), choose.tensor(dtype, *batch, depth, columns)
    return op(a, b)


@family("embedding")
def embedding(choose: Choices, op: Check) -> Call:
    return op(weight_matrix(choose), choose.indices(choose.size()), choose.float_type())


@family(internal.dequantize)
def dequantize(choose: Choices, op: Check) -> Call | None:
    weight = weight_matrix(choose)
    return op(weight) if isinstance(weight, QuantLayout) else None
