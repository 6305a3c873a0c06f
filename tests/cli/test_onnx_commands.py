"""`treadle inspect`, `treadle bench` and `requirements`, on ONNX files."""

import re
import sys

import anyio
import numpy as np
import onnx
import pytest

import treadle
from treadle.cli import main
from treadle.models import ModelError, OnnxModel, requirements
from treadle_testkit import MockBackend

ROWS, COLUMNS = 256, 512


def write(path, nodes="y = MatMul (x, w)", **options):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 17]>
        layer (float[batch, length, {ROWS}] x) => (float[batch, length, {COLUMNS}] y) {{ {nodes} }}
    """)
    weight = onnx.numpy_helper.from_array(np.ones((ROWS, COLUMNS), np.float32), "w")
    model.graph.initializer.append(weight)
    onnx.save(model, path, **options)
    return str(path)


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "layer.onnx")


def test_inspect_lists_inputs_operators_and_weights(file, capsys):
    main(["inspect", file, "--quantize", "q8_0"])
    text = capsys.readouterr().out
    assert re.search(r"input +x +float32\[batch, length, 256\]", text)
    assert re.search(r"MatMul +1", text)
    assert re.search(r"w +\[256, 512\] +float32 +Q8_0 +136 KiB", text)


def test_inspect_and_requirements_refuse_what_loading_would(tmp_path):
    file = write(tmp_path / "odd.onnx", "d = Det (x) y = Cast <to = 11> (d)")
    with pytest.raises(SystemExit, match="lacks: the operator Det; the type float64"):
        main(["inspect", file])
    with pytest.raises(ModelError, match="lacks: the operator Det; the type float64"):
        anyio.run(requirements, file)


@pytest.mark.anyio
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
async def test_requirements_give_the_types_and_the_memory_that_loading_takes(tmp_path, options):
    file = write(tmp_path / "layer.onnx", save_as_external_data=True, location="weights")
    needs = await requirements(file, **options)
    async with MockBackend() as backend, OnnxModel(backend, file, **options):
        (weight,) = backend.weights.values()
        assert needs.memory == pytest.approx(weight.nbytes, rel=0.05)
    assert set(needs.dtypes) == {"float32", options.get("dtype", "float32")}
    assert bool(needs.quant_types) == ("quantize" in options)


def test_bench_times_a_model_at_the_sizes_asked_for(file, capsys, mock_cuda, monkeypatch):
    monkeypatch.setattr("treadle.cli.bench_model._LEAST_SECONDS", 0)
    main(["bench", file, "--backend", "cuda", "--size", "length=7", "--quantize", "int8"])
    text = capsys.readouterr().out
    assert "float32[1, 7, 256]" in text
    assert re.search(r"median of the next 5 +[\d.,]+ ms", text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size", "lenght=7"], "no axis lenght. It has: batch, length"),
        (["--size", f"batch={10**12}"], "the inputs would take"),
        (["--dtype", "int8"], "must be a float type"),
    ],
)
def test_bench_names_a_flag_that_does_not_fit(file, mock_cuda, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", file, "--backend", "cuda", *flags])


def test_bench_refuses_a_model_s_flags_without_one():
    with pytest.raises(SystemExit, match="need a model"):
        main(["bench", "--quantize", "int8"])


def test_a_missing_extra_is_one_line_with_the_cure(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    cure = r'onnx is not installed\. Run: pip install .*"onnx>='
    for command in "inspect", "bench":
        with pytest.raises(SystemExit, match=cure):
            main([command, file])
    with pytest.raises(treadle.UnsupportedError, match=cure):
        anyio.run(requirements, file)
