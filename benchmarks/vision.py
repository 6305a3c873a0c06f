"""ResNet-50's convolutions against ONNX Runtime, and the other vision ops against PyTorch."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from math import prod
from typing import Any, NamedTuple

import anyio

from benchmarks.harness import OURS, Row, Setting, check, race
from benchmarks.peers import as_array, cpu_backend, onnx_session, pytorch
from treadle import ComputeBackend

_PEER = "onnxruntime"
_NAMES = map("w{}".format, count())


class Layer(NamedTuple):
    """A convolution with its epilogue. Values are numbered from 0, which is the input."""

    source: int
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    relu: bool = True
    residual: int | None = None
    pooled: bool = False


def resnet_50() -> list[Layer]:
    layers = [Layer(0, 3, 64, 7, 2, pooled=True)]
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            source = shortcut = len(layers)
            inputs, step = layers[-1].outputs, 1 if block else stride
            if not block:
                layers.append(Layer(source, inputs, 4 * width, 1, step, relu=False))
                shortcut = len(layers)
            layers.append(Layer(source, inputs, width, 1))
            layers.append(Layer(len(layers), width, width, 3, step))
            layers.append(Layer(len(layers), width, 4 * width, 1, residual=shortcut))
    return layers


def _values(backend: ComputeBackend, layers: list[Layer], weights: Any, x: Any) -> list[Any]:
    ops, values = backend.ops, [x]
    for layer, (weight, bias) in zip(layers, weights, strict=True):
        y = ops.conv(values[layer.source], weight, bias, layer.stride, layer.kernel // 2)
        y = y if layer.residual is None else y + values[layer.residual]
        y = ops.relu(y) if layer.relu else y
        values.append(ops.max_pool(y, 3, 2, 1) if layer.pooled else y)
    return values


def _onnx_model(layers: list[Layer], arrays: Any, shape: tuple[int, ...]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    nodes: list[Any] = []
    constants, values = [], ["x"]

    def node(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name := f"y{len(nodes)}"], **attributes))
        return name

    for layer, pair in zip(layers, arrays, strict=True):
        names = next(_NAMES), next(_NAMES)
        constants += list(map(numpy_helper.from_array, pair, names))
        settings = {"strides": [layer.stride] * 2, "pads": [layer.kernel // 2] * 4}
        y = node("Conv", values[layer.source], *names, **settings)
        y = y if layer.residual is None else node("Add", y, values[layer.residual])
        y = node("Relu", y) if layer.relu else y
        if layer.pooled:
            y = node("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        values.append(y)
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info(values[-1], TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "layers", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    return bytes(model.SerializeToString())


def contenders(
    backend: ComputeBackend, setting: Setting, layers: list[Layer], shape: tuple[int, ...]
) -> tuple[dict[str, Callable[[], Any]], list[tuple[int, ...]]]:
    """Each takes and gives contiguous tensors. Also returns the shape of each value."""
    normal, arrays = partial(setting.generator.standard_normal, dtype="f4"), []
    for _, inputs, outputs, kernel, *_ in layers:
        weight = normal((outputs, inputs, kernel, kernel)) / (kernel * inputs**0.5)
        arrays.append((weight, normal(outputs)))
    weights = [[backend.weights.put(next(_NAMES), each) for each in pair] for pair in arrays]
    x = backend.factory.from_numpy(pixels := normal(shape))
    graph = anyio.run(backend.capture, lambda x: _values(backend, layers, weights, x)[-1], x)
    session = onnx_session(_onnx_model(layers, arrays, shape), setting.threads)
    runs = {OURS: partial(graph, x), _PEER: lambda: session.run(None, {"x": pixels})[0]}
    check(f"{len(layers)} layers on {shape}", as_array(runs[OURS]()), runs[_PEER](), 1e-4)
    return runs, [value.shape for value in _values(backend, layers, weights, x)]


def resnet(setting: Setting) -> Iterator[Row]:
    height, width = map(int, setting.generator.integers(200, 250, 2))
    layers = resnet_50()
    with cpu_backend(setting.threads) as backend:
        runs, shapes = contenders(backend, setting, layers, (1, 3, height, width))
        yield Row(f"ResNet-50, {height} x {width}", race(runs, setting.rounds), target="0.9x")

        repeats = Counter((Layer(0, *layer[1:5]), shapes[layer.source]) for layer in layers)
        total = {OURS: 0.0, _PEER: 0.0}
        for (layer, shape), times in repeats.items():
            runs, (_, out) = contenders(backend, setting, [layer], shape)
            seconds = race(runs, setting.rounds)
            total = {name: total[name] + times * seconds[name] for name in total}
            job = f"conv {layer.kernel} x {layer.kernel}, {shape[1:]} to {out[1:]}"
            operations = 2 * prod(out) * layer.inputs * layer.kernel**2
            yield Row(job, seconds, operations=operations, arithmetic="float32")
        yield Row("ResNet-50, layer by layer", total, target="0.9x")


def cases(backend: ComputeBackend, setting: Setting, channels: int) -> dict[str, tuple[Any, Any]]:
    """For each job: our function of `x`, and PyTorch's."""
    torch = pytorch(setting.threads)
    ops, nn = backend.ops, torch.nn.functional

    def both(ours: Any, theirs: Any, *shapes: tuple[int, ...], **settings: Any) -> tuple[Any, Any]:
        """`shapes` are those of the weight and the bias."""
        arrays = [setting.generator.standard_normal(shape, "f4") for shape in shapes]
        named = dict(zip(("weight", "bias"), arrays, strict=False))
        stored = {name: backend.weights.put(next(_NAMES), each) for name, each in named.items()}
        shared = {name: torch.from_numpy(each) for name, each in named.items()}
        return partial(ours, **stored, **settings), partial(theirs, **shared, **settings)

    each = (channels,)
    return {
        "max_pool": both(ops.max_pool, nn.max_pool2d, kernel_size=3, stride=2, padding=1),
        "avg_pool": both(ops.avg_pool, nn.avg_pool2d, kernel_size=2),
        "nearest resize": both(ops.resize, nn.interpolate, scale_factor=2),
        "linear resize": both(ops.resize, nn.interpolate, scale_factor=1.5, mode="bilinear"),
        "group_norm": both(ops.group_norm, nn.group_norm, each, each, num_groups=32),
        "depthwise conv": both(
            ops.conv, nn.conv2d, (channels, 1, 3, 3), each, padding=1, groups=channels
        ),
        "conv_transpose": both(
            ops.conv_transpose, nn.conv_transpose2d, (channels, 32, 4, 4), stride=2, padding=1
        ),
    }


def other_ops(setting: Setting) -> Iterator[Row]:
    torch, draw = pytorch(setting.threads), setting.generator.integers
    shape = 2, 32 * int(draw(3, 6)), int(draw(80, 120)), int(draw(80, 120))
    first = torch.from_numpy(setting.generator.standard_normal(shape, "f4"))
    last = first.contiguous(memory_format=torch.channels_last)
    with cpu_backend(setting.threads) as backend:
        for job, (ours, theirs) in cases(backend, setting, shape[1]).items():
            for order, x in ("first", first), ("last", last):
                shared = backend.factory.from_dlpack(x)
                runs = {OURS: partial(ours, shared), "pytorch": partial(theirs, x)}
                check(job, as_array(runs[OURS]()), as_array(runs["pytorch"]()), 1e-4)
                seconds = race(runs, setting.rounds)
                yield Row(f"{job} {shape}, channels {order}", seconds, target="0.8x")
