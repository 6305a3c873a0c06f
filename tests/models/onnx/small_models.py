"""Models from ONNX's text format, and their check against ONNX Runtime."""

import re

import numpy as np
import onnx
import onnxruntime

from treadle.models import OnnxModel


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def build(text, opset=20, **constants):
    """`text` is a graph and any functions. Python's floats become float32, and its ints int64."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def save(model, folder):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def reference(path, inputs):
    """With none of ONNX Runtime's own rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


async def check(backend, path, *feeds, tolerance=1e-5, **options):
    """Run each of `feeds` eagerly, as it is captured and as a replay. Returns the last graph."""
    async with OnnxModel(backend, path, warm=False, **options) as model:
        for inputs in feeds:
            expected = reference(path, inputs)
            for _ in range(3):
                outputs = await model.run(inputs)
                assert list(outputs) == list(expected)
                for name, value in expected.items():
                    assert (outputs[name].dtype, outputs[name].shape) == (value.dtype, value.shape)
                    is_number = ~np.isnan(value)
                    assert np.isnan(outputs[name][~is_number]).all(), name
                    got, wanted = (x[is_number].astype(float) for x in (outputs[name], value))
                    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted), name
        return model.graph


def ops_in(graph):
    """Every op that a printed graph calls, in sorted order."""
    return sorted(re.findall(r"(\w+)\(", graph.partition("\n")[2]))
