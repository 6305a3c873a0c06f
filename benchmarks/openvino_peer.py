"""OpenVINO as a contender, with its usage reporting off."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


def openvino() -> Any:
    """The module. It reports its use through a second package, and is silent without that."""
    if find_spec("openvino_telemetry") is not None:
        raise RuntimeError(
            "OpenVINO would report its use. First run: pip uninstall openvino-telemetry"
        )
    import openvino

    return openvino


def has_bfloat16() -> bool:
    """Whether OpenVINO has bfloat16 arithmetic on this processor."""
    return "BF16" in openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def cpu_settings(threads: int) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        # By default it leaves out each core's second thread, and so may use fewer than it is given.
        "ENABLE_HYPER_THREADING": True,
        # Pinning would hold the calling thread, which the other contenders share, to one core.
        "ENABLE_CPU_PINNING": False,
    }


def compile_onnx(
    path: str | Path, precision: str, threads: int
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from named arrays to the model's outputs in order, tuned for latency.

    `precision` is "float32" or "bfloat16". A quantized file's integer products stay integer.
    """
    settings = cpu_settings(threads) | {"INFERENCE_PRECISION_HINT": _PRECISIONS[precision]}
    model = openvino().Core().compile_model(str(path), "CPU", settings)
    if (used := model.get_property("INFERENCE_NUM_THREADS")) != threads:
        raise RuntimeError(f"OpenVINO took {used} threads, not {threads}")
    request = model.create_infer_request()
    return lambda inputs: list(request.infer(dict(inputs), share_inputs=True).to_tuple())
