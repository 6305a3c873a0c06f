"""From the graph that an exporter wrote to the one that a person would have."""

from treadle import ComputeBackend, DataType, QuantType
from treadle.models.onnx.ir import Graph
from treadle.models.onnx.rewrites import attention, cleanup, functions, precision, products
from treadle.models.onnx.rewrites.quantized import QuantizedProducts
from treadle.models.onnx.rewrites.rewriter import ANY_OP, rewrite


def optimize(
    graph: Graph, backend: ComputeBackend, quantize: QuantType | None, dtype: DataType | None
) -> None:
    """Change the graph in place. Only `quantize` and `dtype` change what it computes."""
    formats = backend.capabilities().supported_quant_types
    rewrite(graph, {"CastLike": cleanup.cast_like})
    rewrite(graph, {"Identity": cleanup.identity, "Cast": cleanup.needless_cast})
    # This comes before folding, which would turn the file's quantized weights into floats.
    rewrite(graph, QuantizedProducts(formats, may_round=quantize is not None).rules())
    folding = cleanup.folding_constants(backend)
    rewrite(graph, {"Transpose": cleanup.transposed_constant, ANY_OP: folding})
    rewrite(graph, {ANY_OP: cleanup.merging_repeats()})
    rewrite(graph, {"Add": functions.layer_norm, "Mul": functions.gelu})
    rewrite(
        graph,
        {"Mul": functions.rms_norm, "Reshape": functions.group_norm, "Sub": functions.log_softmax},
    )
    rewrite(graph, {"MatMul": attention.attention, "Reshape": attention.transposed_keys})
    linear = products.making_linears()
    rewrite(
        graph,
        {
            "MatMul": linear,
            "Gemm": linear,
            "Add": products.absorb,
            "Mul": products.absorb,
            "BatchNormalization": products.batch_norm,
        },
    )
    if quantize is not None:
        rewrite(graph, {products.LINEAR: precision.quantizing(quantize)})
    if dtype is not None:
        # The CPU convolves in float32 whatever it is given, so there it would only lose bits.
        rewrite(graph, precision.narrowing(dtype, with_convolutions=backend.is_accelerated))
