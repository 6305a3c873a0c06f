"""From a file's messages to values and nodes that can all run, or else to a list of what cannot."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
)

from treadle import WeightFileError
from treadle.models.errors import ModelError
from treadle.models.onnx import operators as operators  # Importing registers them.
from treadle.models.onnx import schemas
from treadle.models.onnx.contract import find
from treadle.models.onnx.files import OnnxFile
from treadle.models.onnx.ir import Graph, Node, Value
from treadle.models.onnx.signature import TensorSpec
from treadle.models.onnx.tensors import DTYPES, NIBBLES, loader, type_name
from treadle.models.threads import checkpoint

OLDEST_OPSET = 11
MAX_NODES = 1 << 18
"""With every function expanded."""
MAX_DEPTH = 48
"""Of subgraphs and functions within each other."""


class Imported(NamedTuple):
    graph: Graph
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def import_model(file: OnnxFile) -> Imported:
    """Check the whole model. No external data is read, except a node's own attributes."""
    return _Importer(file).run()


class _Scope(NamedTuple):
    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]
    """Within a function, the attributes that it was called with."""
    depth: int


class _Importer:
    def __init__(self, file: OnnxFile) -> None:
        self._file, self._model = file, file.read()
        self._functions = {(f.domain, f.name, f.overload): f for f in self._model.functions}
        self._types: dict[Value, TypeProto] = {}
        self._lacking: dict[str, None] = {}
        self._before_widening: dict[Value | None, Value] = {}
        """For each float64 that a `Cast` makes of a narrower float, that float."""
        self._node_count = 0

    def run(self) -> Imported:
        proto, opsets = self._model.graph, _opsets(self._model.opset_import)
        newest = defs.onnx_opset_version()
        if opsets.get("", newest) > newest:
            raise ModelError(
                f"{self._file.name} has opset {opsets['']}, but the installed onnx package knows "
                f"only up to {newest}. Upgrade it"
            )
        graph = self._graph(proto, _Scope(ChainMap(), opsets, {}, 0))
        declared = {info.name: info for info in proto.input}
        inputs = {value.name: self._spec(declared[value.name], value) for value in graph.inputs}
        named = zip(proto.output, graph.outputs, strict=True)
        outputs = {info.name: self._spec(info, value) for info, value in named}
        if self._lacking:
            listed = "; ".join(x if x.isprintable() else repr(x) for x in sorted(self._lacking))
            raise ModelError(f"{self._file.name} needs what Treadle lacks: {listed}")
        by_name = dict(zip((info.name for info in proto.output), graph.outputs, strict=True))
        graph.outputs = list(by_name.values())
        return Imported(graph, inputs, outputs)

    def _damaged(self, reason: str) -> WeightFileError:
        return WeightFileError(f"{self._file.name} is damaged: {reason}")

    def _check_text(self, *names: object) -> None:
        """Protocol Buffers gives bytes in the place of a string that is not UTF-8."""
        if bytes in map(type, names):
            raise self._damaged("one of its names is not text")

    def _spec(self, info: ValueInfoProto, value: Value) -> Any:
        """A `TensorSpec`, or None if the model is about to be refused."""
        if info.type.WhichOneof("value"):
            self._check_type(info.type)
        self._check_type(self._types.get(value))
        dtype = value.dtype or DTYPES.get(info.type.tensor_type.elem_type)
        if dtype is None and not self._lacking:
            raise self._damaged(f"{info.name!r:.200} has no type")
        return dtype and TensorSpec(dtype, schemas.axes(info.type))

    def _check_type(self, kind: TypeProto | None) -> None:
        which = kind.WhichOneof("value") if kind else None
        if kind is None or which is None:
            return
        if which != "tensor_type":
            self._lacking[f"the type {which.removesuffix('_type')}"] = None
        elif (code := kind.tensor_type.elem_type) and code not in DTYPES:
            self._lacking[f"the type {type_name(code)}"] = None

    def _typed(self, value: Value, kind: TypeProto | None) -> Value:
        if kind is not None and kind.WhichOneof("value"):
            self._types[value] = kind
            value.dtype = DTYPES.get(kind.tensor_type.elem_type)
            if (axes := schemas.axes(kind)) is not None:
                value.shape = tuple(size if isinstance(size, int) else None for size in axes)
        return value

    def _constant(self, name: str, tensor: TensorProto) -> Value:
        code = tensor.data_type
        value = self._typed(Value(name), helper.make_tensor_type_proto(code, tensor.dims))
        value.dtype = value.dtype or NIBBLES.get(code)
        if value.dtype is not None:
            value.load = loader(tensor, self._file)
        elif not code:
            raise self._damaged(f"the tensor {name!r:.200} has no type")
        return value

    def _deeper(self, scope: _Scope) -> int:
        if scope.depth >= MAX_DEPTH:
            raise self._damaged(f"its functions and subgraphs nest over {MAX_DEPTH} deep")
        return scope.depth + 1

    def _graph(self, proto: GraphProto, outer: _Scope, fed: Sequence[Value | None] = ()) -> Graph:
        """`fed` has the values that a subgraph's inputs start as, which give their dtypes."""
        scope = outer._replace(values=outer.values.new_child(), depth=self._deeper(outer))
        self._check_text(*(info.name for info in (*proto.input, *proto.output)))
        self._check_text(*(tensor.name for tensor in proto.initializer), *scope.opsets)
        if proto.sparse_initializer:
            self._lacking["sparse initializers"] = None
            scope.values.update({x.values.name: Value("") for x in proto.sparse_initializer})
        stored = {tensor.name: self._constant(tensor.name, tensor) for tensor in proto.initializer}
        inputs = []
        for at, info in enumerate(info for info in proto.input if info.name not in stored):
            kind, first = info.type, fed[at] if at < len(fed) else None
            if first in self._types and not kind.WhichOneof("value"):
                kind = helper.make_tensor_type_proto(self._types[first].tensor_type.elem_type, None)
            inputs.append(self._typed(Value(info.name), kind))
        scope.values.update(stored | {value.name: value for value in inputs})
        nodes = [node for each in proto.node for node in self._nodes(each, scope)]
        outputs = [self._lookup(info.name, scope) for info in proto.output]
        if None in outputs:
            raise self._damaged("a graph has an output with no name")
        return Graph(inputs, nodes, [value for value in outputs if value])

    def _lookup(self, name: str, scope: _Scope) -> Value | None:
        if name and name not in scope.values:
            raise self._damaged(f"{name!r:.200} is used before anything makes it")
        return scope.values[name] if name else None

    def _nodes(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        """What stands for one of the file's nodes. Its outputs are added to the scope."""
        checkpoint()
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise WeightFileError(f"{self._file.name} has over {MAX_NODES:,} nodes, the limit")
        self._check_text(proto.op_type, proto.domain, proto.name, *proto.input, *proto.output)
        self._check_text(*(attribute.name for attribute in proto.attribute))
        inputs = [self._lookup(name, scope) for name in proto.input]
        proto = schemas.resolved(proto, inputs, scope.arguments)
        inputs = inputs[: len(proto.input)]
        if local := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._expand(local, proto, inputs, scope, local.attribute_proto)

        op = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
        if proto.domain not in scope.opsets:
            raise self._damaged(f"it has no opset for {op!r:.200}")
        if not proto.output:
            raise self._damaged(f"a node of {op!r:.200} has no outputs")
        opset = scope.opsets[proto.domain]
        schema = schemas.find(proto, opset)
        if op == "Constant" and (tensor := schemas.constant_tensor(proto)) is not None:
            scope.values[proto.output[0]] = self._constant(proto.output[0], tensor)
            return []

        attributes = {each.name: self._attribute(each, scope, inputs) for each in proto.attribute}
        outputs = [Value(name) if name else None for name in proto.output]
        node = Node(op, inputs, outputs, attributes, opset, proto.name)
        types = [self._types.get(value) if value else None for value in inputs]
        self._infer(node, proto, schema, types, scope)
        if self._defer_widening(node):
            scope.values[node.output.name] = node.output
            return [node]
        if op in ("IsInf", "IsNaN"):
            node.inputs = [self._before_widening.get(value, value) for value in inputs]
        reasons = self._refusals(node, schema)
        if reasons and schema and (function := schemas.definition(schema, proto, opset, types)):
            defaults = [each.default_value for each in schema.attributes.values()]
            before = dict(self._lacking)
            nodes = self._expand(function, proto, inputs, scope, defaults)
            if len(self._lacking) > len(before):
                self._lacking.update(dict.fromkeys(reasons))
            return nodes
        self._lacking.update(dict.fromkeys(reasons))
        for value in *node.inputs, *outputs:
            if value and not (op == "DequantizeLinear" and value.is_constant):
                self._check_type(self._types.get(value))
        scope.values.update({value.name: value for value in outputs if value})
        return [node]

    def _defer_widening(self, node: Node) -> bool:
        """Whether it casts a float to float64, which is then refused only by a node that needs it.

        PyTorch's older exporter casts so before `IsInf`, which can read the float itself.
        """
        x = node.input(0)
        widens = node.op == "Cast" and node.attributes.get("to") == TensorProto.DOUBLE
        if not (widens and node.outputs[0] and x and x.dtype and x.dtype.is_float):
            return False
        self._before_widening[node.output] = x
        return True

    def _refusals(self, node: Node, schema: defs.OpSchema | None) -> list[str]:
        if schema is not None and not schema.domain and node.opset < OLDEST_OPSET:
            current = defs.get_schema(schema.name, OLDEST_OPSET)
            if current.since_version != schema.since_version:
                return [f"{node.op} of opset {node.opset} (convert it to {OLDEST_OPSET} or later)"]
        operator = find(node.op, node.opset)
        is_internal = node.op.startswith("treadle.")  # Only the rewrites make these.
        if operator is None or is_internal or (schema is None and "." not in node.op):
            return [f"the operator {node.op:.200}"]
        return [f"{node.op} {reason:.200}" for reason in operator.refusals(node)]

    def _infer(
        self,
        node: Node,
        proto: NodeProto,
        schema: defs.OpSchema | None,
        types: list[TypeProto | None],
        scope: _Scope,
    ) -> None:
        """Give the node's outputs their types, where those can be known."""
        inferred: Iterable[TypeProto | None]
        if (bodies := node.subgraphs()) and node.op in ("If", "Loop", "Scan"):
            first = 1 if node.op == "Loop" else 0  # A loop's body gives its condition first.
            results = bodies[0].outputs[first:]
            inferred = [schemas.shapeless(self._types.get(value)) for value in results]
        elif schema is None or schema.deprecated:  # ONNX infers nothing for either.
            inferred = [schemas.shapeless(kind) for kind in types[:1] if find(node.op, node.opset)]
        else:
            try:
                inferred = schemas.output_types(schema, proto, types, scope.opsets)
            except onnx.checker.ValidationError as error:
                raise self._damaged(f"{node.op} {node.name!r:.200}: {str(error)!r:.400}") from None
        for value, kind in zip(node.outputs, inferred, strict=False):
            if value is not None:
                self._typed(value, kind)

    def _attribute(self, proto: AttributeProto, scope: _Scope, inputs: list[Value | None]) -> Any:
        match proto.type:
            case AttributeProto.GRAPH:
                return self._graph(proto.g, scope, inputs)
            case AttributeProto.TENSOR:
                value = self._constant(proto.name, proto.t)
                self._check_type(self._types[value])
                return value.array() if value.is_constant else None
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(each.decode(errors="replace") for each in proto.strings)
            case AttributeProto.UNDEFINED:
                raise self._damaged(f"the attribute {proto.name!r:.200} has no type")
        found = helper.get_attribute_value(proto)
        return tuple(found) if isinstance(found, list) else found

    def _expand(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: list[Value | None],
        outer: _Scope,
        defaults: Iterable[AttributeProto],
    ) -> list[Node]:
        """A function's nodes, in the place of a call of it."""
        values: dict[str, Value | None] = dict.fromkeys(function.input)
        values.update(zip(function.input, inputs, strict=False))
        arguments = {each.name: each for each in (*defaults, *call.attribute) if each.type}
        opsets = {**outer.opsets, **_opsets(function.opset_import)}
        scope = _Scope(ChainMap(values), opsets, arguments, self._deeper(outer))
        nodes = [node for each in function.node for node in self._nodes(each, scope)]
        for name, inner in zip(call.output, function.output, strict=False):
            if name:
                outer.values[name] = self._lookup(inner, scope)
        return nodes


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {schemas.domain(each.domain): each.version for each in imports}
