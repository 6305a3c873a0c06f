"""What the `onnx` package knows of an operator: its outputs' types, and its definition."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

_CONSTANT_DTYPES = {
    ("value_float", AttributeProto.FLOAT): np.float32,
    ("value_floats", AttributeProto.FLOATS): np.float32,
    ("value_int", AttributeProto.INT): np.int64,
    ("value_ints", AttributeProto.INTS): np.int64,
}


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def find(node: NodeProto, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(node.op_type, opset, node.domain)
    except (defs.SchemaError, TypeError):  # TypeError: a name that is not text, or a huge opset.
        return None


def resolved(
    node: NodeProto, inputs: Sequence[Any], arguments: Mapping[str, AttributeProto]
) -> NodeProto:
    """The node with its function's arguments filled in, and no absent value ending a list."""
    names = [name if value else "" for name, value in zip(node.input, inputs, strict=True)]
    names, outputs = _trimmed(names), _trimmed(list(node.output))
    has_references = any(each.ref_attr_name for each in node.attribute)
    is_same = (names, outputs, domain(node.domain)) == ([*node.input], [*node.output], node.domain)
    if is_same and not has_references:
        return node
    result = NodeProto(op_type=node.op_type, input=names, output=outputs, name=node.name)
    result.domain, result.overload = domain(node.domain), node.overload
    for attribute in node.attribute:
        source = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            result.attribute.append(source)
            result.attribute[-1].name = attribute.name
    return result


def _trimmed(names: list[str]) -> list[str]:
    while names and not names[-1]:
        names.pop()
    return names


def constant_tensor(node: NodeProto) -> TensorProto | None:
    """The value of a `Constant`, unless it is text or sparse."""
    if len(node.attribute) != 1 or len(node.output) != 1:
        return None
    (attribute,) = node.attribute
    if dtype := _CONSTANT_DTYPES.get((attribute.name, attribute.type)):
        return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
    return attribute.t if attribute.name == "value" else None


def axes(kind: TypeProto) -> tuple[int | str | None, ...] | None:
    """Each axis's size, or else its name, if it has one."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in kind.tensor_type.shape.dim
    )


def shapeless(kind: TypeProto | None) -> TypeProto | None:
    if kind is None or not kind.HasField("tensor_type"):
        return kind
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, None)


def output_types(
    schema: defs.OpSchema,
    node: NodeProto,
    types: Sequence[TypeProto | None],
    opsets: Mapping[str, int],
) -> list[TypeProto | None]:
    """Empty if they cannot be known. Raises `ValidationError` if the node breaks its schema."""
    if any(name and kind is None for name, kind in zip(node.input, types, strict=True)):
        return []
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    # Shapes that do not fit are for the ops to refuse, if this node ever runs.
    for attempt in types, map(shapeless, types):
        named = {name: kind for name, kind in zip(node.input, attempt, strict=True) if kind}
        with suppress(shape_inference.InferenceError, ValueError):
            found = shape_inference.infer_node_outputs(schema, node, named, opset_imports=imports)
            return [found.get(name) for name in node.output]
    return []


def definition(
    schema: Any, node: NodeProto, opset: int, types: Sequence[TypeProto | None]
) -> FunctionProto | None:
    """The operator in terms of others, if ONNX defines it so."""
    data = b""
    if versions := [each for each in schema.function_opset_versions if each <= opset]:
        data = schema.get_function_with_opset_version(max(versions))
    elif versions := schema.context_dependent_function_opset_versions:
        version = max((each for each in versions if each <= opset), default=min(versions))
        known = [(kind or TypeProto()).SerializeToString() for kind in types]
        with suppress(ValueError, RuntimeError):
            build = schema.get_context_dependent_function_with_opset_version
            data = build(version, node.SerializeToString(), known)
    elif versions := schema.function_opset_versions:
        data = schema.get_function_with_opset_version(min(versions))
    function = FunctionProto.FromString(data)
    return function if function.node else None
