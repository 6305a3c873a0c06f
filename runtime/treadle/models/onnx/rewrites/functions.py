"""Norms, GELU and log-softmax, where an exporter has spelled them out."""

from math import pi, sqrt

from treadle.models.onnx.ir import Node, Value
from treadle.models.onnx.rewrites.rewriter import Pattern, Rewriter, number


def _half_of_x_times(factor: Pattern) -> Pattern:
    return [
        ("Mul", ("Mul", "x", factor), 0.5),
        ("Mul", ("Mul", "x", 0.5), factor),
        ("Mul", ("Mul", factor, 0.5), "x"),
    ]


_CUBE = [("Pow", "x", 3), ("Mul", ("Mul", "x", "x"), "x")]
_ERF = "Erf", [("Div", "x", sqrt(2)), ("Mul", "x", sqrt(0.5))]
_TANH = "Tanh", ("Mul", ("Add", "x", ("Mul", _CUBE, 0.044715)), sqrt(2 / pi))
_GELUS = {"none": _half_of_x_times(("Add", _ERF, 1)), "tanh": _half_of_x_times(("Add", _TANH, 1))}


def gelu(rewriter: Rewriter, node: Node) -> Value | None:
    for approximate, pattern in _GELUS.items():
        if found := rewriter.match(node, pattern):
            return rewriter.add("Gelu", [found["x"]], node.output, approximate=approximate)
    return None


_LAYER_NORM = (
    "Add",
    ("Mul", ("Div", "centred", ("Sqrt", ("Add", "variance", "epsilon"))), "weight"),
    "bias",
)
_SQUARE = [("Pow", "x", 2), ("Mul", "x", "x")]


def reduced(rewriter: Rewriter, result: Value | None, op: str) -> tuple[Value, int] | None:
    """What `op` reduced along one axis that it kept, and that axis. The last is -1."""
    node = rewriter.producer(result, op)
    if node is None or not node.attributes.get("keepdims", 1) or not (x := node.input(0)):
        return None
    axis, *others = node.attributes.get("axes") or (number(node.input(1)),)
    if axis is None or others:
        return None
    return x, -1 if x.shape and axis == len(x.shape) - 1 else int(axis)


def _averaged(rewriter: Rewriter, mean: Value | None) -> Value | None:
    """What `mean` is the mean of, along the last axis."""
    found = reduced(rewriter, mean, "ReduceMean")
    return found[0] if found and found[1] == -1 else None


def _is_row(value: Value) -> bool:
    return value.is_constant and len(value.sizes) == 1 and value.size > 1


def layer_norm(rewriter: Rewriter, node: Node) -> Value | None:
    for found in rewriter.matches(node.output, _LAYER_NORM):
        weight, bias, epsilon = found["weight"], found["bias"], number(found["epsilon"])
        subtraction = rewriter.producer(found["centred"], "Sub")
        if not (subtraction and epsilon and epsilon > 0 and _is_row(weight) and _is_row(bias)):
            continue
        x, mean = subtraction.inputs
        squares = rewriter.matches(_averaged(rewriter, found["variance"]), _SQUARE)
        if _averaged(rewriter, mean) is x and any(s["x"] is found["centred"] for s in squares):
            inputs = x, weight, bias
            return rewriter.add("LayerNormalization", inputs, node.output, epsilon=epsilon)
    return None


_ROOT = "Sqrt", ("Add", "mean_square", "epsilon")
_RMS_NORM = (
    "Mul",
    [("Div", "x", _ROOT), ("Mul", "x", [("Div", 1, _ROOT), ("Reciprocal", _ROOT)])],
    "weight",
)


def rms_norm(rewriter: Rewriter, node: Node) -> Value | None:
    for found in rewriter.matches(node.output, _RMS_NORM):
        x, weight, epsilon = found["x"], found["weight"], number(found["epsilon"])
        squares = rewriter.matches(_averaged(rewriter, found["mean_square"]), _SQUARE)
        if epsilon and epsilon > 0 and _is_row(weight) and any(s["x"] is x for s in squares):
            return rewriter.add("RMSNormalization", [x, weight], node.output, epsilon=epsilon)
    return None


def log_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    """Step by step, its sum rounds away all that a likely class's result is made of."""
    found = rewriter.match(node, ("Sub", ("Sub", "x", "largest"), ("Log", "sum")))
    total = found and reduced(rewriter, found["sum"], "ReduceSum")
    if not (found and total and (exp := rewriter.producer(total[0], "Exp"))):
        return None
    x, axis = found["x"], total[1]
    is_shifted = reduced(rewriter, found["largest"], "ReduceMax") == (x, axis)
    if is_shifted and exp.inputs[0] is node.inputs[0]:
        return rewriter.add("LogSoftmax", [x], node.output, axis=axis)
    return None


_GROUP_NORM = (
    "Reshape",
    ("InstanceNormalization", ("Reshape", "x", "groups"), "ones", "zeros"),
    "shape",
)


def group_norm(rewriter: Rewriter, node: Node) -> Value | None:
    """Its reshapes would copy a convolution's result, whose channels lie side by side."""
    found = rewriter.match(node, _GROUP_NORM)
    if not found or not all(found[name].is_constant for name in ("groups", "ones", "zeros")):
        return None
    x, count = found["x"], found["ones"].size
    shape = rewriter.producer(found["shape"], "Shape")
    norm = rewriter.producer(node.inputs[0], "InstanceNormalization")
    channels = x.shape[1] if x.shape and len(x.shape) > 2 else None
    if (
        norm
        and shape
        and (shape.inputs, shape.attributes) == ([x], {})
        and channels
        and channels % count == 0
        and found["groups"].array().tolist() == [0, count, -1]
        and (found["ones"].array() == 1).all()
        and not found["zeros"].array().any()
    ):
        return rewriter.add("treadle.GroupNorm", [x], node.output, groups=count, **norm.attributes)
    return None
