"""What a model takes, gives and needs, without loading it or reading its external data."""

from collections import Counter
from os import PathLike
from typing import NamedTuple

from treadle import DataType, DTypeLike, QuantLike, QuantType, quant
from treadle.models.onnx.files import OnnxFile
from treadle.models.onnx.importing import import_model
from treadle.models.onnx.ir import HOST_SIZE, Node, Value
from treadle.models.onnx.rewrites import precision
from treadle.models.onnx.signature import TensorSpec

_FLOAT32_BYTES = 4


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    file_type: DataType
    loads_as: DataType | QuantType
    memory: int
    """An estimate, with the copy that the CPU packs of a convolution's weight."""


class Summary(NamedTuple):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    operators: Counter[str]
    """With each function expanded."""
    weights: list[Weight]
    dtypes: set[DataType]
    """Of every value that is computed or stored."""

    @property
    def memory(self) -> int:
        return sum(weight.memory for weight in self.weights)


def summarize(
    source: str | PathLike[str], quantize: QuantLike | None = None, dtype: DTypeLike | None = None
) -> Summary:
    """As if for an `OnnxModel` with these options, and with its refusals. This blocks."""
    qtype, narrow = precision.parse(quantize, dtype)
    model = import_model(OnnxFile(source))
    nodes = [node for graph in model.graph.walk() for node in graph.nodes]
    readers = {value: node for node in nodes for value in node.inputs}
    constants = [value for value in model.graph.borrowed() if value.size > HOST_SIZE]
    weights = [_weight(value, readers.get(value), qtype, narrow) for value in constants]

    values = [*model.graph.inputs, *(x for node in nodes for x in (*node.inputs, *node.outputs))]
    dtypes = {value.dtype for value in values if value and value.dtype}
    dtypes |= {narrow} if narrow else set()
    return Summary(model.inputs, model.outputs, Counter(node.op for node in nodes), weights, dtypes)


def _weight(
    value: Value, reader: Node | None, qtype: QuantType | None, narrow: DataType | None
) -> Weight:
    """Where only its values could tell how it will be stored, this takes the larger way."""
    assert value.dtype is not None
    op, shape, count = reader.op if reader else "", value.sizes, value.size
    loads_as, packed = value.dtype, 0
    is_matrix = len(shape) == 2 and value.dtype.is_float
    if reader and op in ("MatMul", "Gemm") and reader.input(1) is value and is_matrix:
        rows, length = shape if reader.attributes.get("transB") else shape[::-1]
        if qtype and (found := quant.nearest_format(qtype, length)):
            nbytes = rows * quant.row_nbytes(found, length)
            return Weight(value.name, shape, value.dtype, found, nbytes)
        loads_as = narrow or loads_as
    elif reader and op == "com.microsoft.MatMulNBits" and reader.input(1) is value:
        loads_as, count = DataType.FLOAT32, count * 8 // max(reader.attributes.get("bits", 4), 1)
    elif ("Conv" in op or op == "DequantizeLinear") and len(shape) > 2:
        loads_as = loads_as if loads_as.is_float else DataType.FLOAT32
        packed = count * _FLOAT32_BYTES
    elif op in ("MatMulInteger", "DequantizeLinear") and value.dtype is not DataType.INT8:
        loads_as = DataType.FLOAT32
    return Weight(value.name, shape, value.dtype, loads_as, count * loads_as.itemsize + packed)
