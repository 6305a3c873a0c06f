from pathlib import Path

from mypy import api

ROOT = Path(__file__).parents[2]

PROGRAM = """
from typing import assert_type

from treadle_interfaces import ComputeBackend, QuantizedTensor, TensorLike, Weight

def model(backend: ComputeBackend, x: TensorLike, quantize: str | None) -> None:
    ops, weights = backend.ops, backend.weights
    ops.linear(x, weights["h"], weights.get("bias"))
    ops.linear(x, weights["experts"][5])
    ops.rms_norm(x, weights["n"])
    weights["q"].dequantize()
    weights.put("w", weights["w"].to_numpy().T, replace=True)
    ops.linear(x, weights.put("either", [[1.0]], quantize))

    assert_type(weights["w"], Weight)
    assert_type(weights.get("w"), Weight | None)
    assert_type(list(weights.values()), list[Weight])
    assert_type(dict(weights.items()), dict[str, Weight])
    assert_type(weights.put("plain", [1.0]), TensorLike)
    assert_type(weights.put("packed", [[1.0]], quantize="q8_0"), QuantizedTensor)
    weights["w"].to_numpi()  # type: ignore[attr-defined]
"""


def test_programs_that_use_weights_are_type_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(ROOT / "interfaces"))
    report, errors, status = api.run(["--strict", "-c", PROGRAM])
    assert status == 0, report + errors
