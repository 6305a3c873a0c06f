"""Prove the CUDA backend on a real GPU, and time it. It needs no network.

Each stage is a process with a time limit, and prints as it goes. A stage that fails or hangs
does not stop the next. The PyTorch columns appear if PyTorch is installed with CUDA.
"""

import argparse
import os
import sys

from benchmarks.gpu.processes import Stage, run_stages
from treadle import BackendUnavailableError
from treadle.core.process import cpu_quota
from treadle.cuda.driver import find_gpus

TIMINGS = {"products": 55, "attention": 30, "llama-8b": 170, "llama-1b": 80, "encoder": 45}
LIMITS = {"smoke": 50, "compile": 120, **TIMINGS, "tests": 180, "exhaustive": 380}
"""In seconds. The tests take under 10 minutes together, and so does all the rest."""
GROUPS = {"timings": ["compile", *TIMINGS]}
MOST_WORKERS = 12
"""Each has a CUDA context of its own."""
REHEARSED_TESTS = "tests/cuda/test_dlpack.py"


def python(*arguments: str) -> list[str]:
    return [sys.executable, "-u", *arguments]


def pytest(*selection: str) -> list[str]:
    """In several processes, because most of the time goes on compiling."""
    workers = min(MOST_WORKERS, cpu_quota())
    return python(
        *("-m", "pytest", "-p", "benchmarks.gpu.pytest_plugin", "-q", "--tb=short"),
        *(f"--numprocesses={workers}", "--max-worker-restart=100"),
        *("-o", "faulthandler_timeout=120", "-o", "faulthandler_exit_on_timeout=true"),
        "--continue-on-collection-errors",
        *selection,
    )


def commands(name: str, rehearse: bool) -> list[list[str]]:
    stage = python("-m", "benchmarks.gpu.stage", *(["--rehearse"] if rehearse else []))
    match name:
        case "tests" | "exhaustive" if rehearse:
            return [pytest(REHEARSED_TESTS)]
        case "tests":
            return [pytest("tests/cuda")]
        case "exhaustive":
            return [pytest("tests/cuda", "-m", "exhaustive")]
        case "compile":  # Side by side, so that each timing finds its kernels in Triton's cache.
            return [[*stage, "--untimed", each] for each in TIMINGS]
    return [[*stage, name]]


def main(argv: list[str] | None = None) -> bool:
    """Whether every stage ended in time, with right results and its targets met."""
    known = ", ".join([*LIMITS, *GROUPS])
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", default=LIMITS, help=f"of {known}; by default all")
    parser.add_argument("--limit", type=float, help="seconds for each stage, in place of its own")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, at tiny sizes")
    options = parser.parse_args(argv)
    names = [name for each in options.stages for name in GROUPS.get(each, [each])]
    if unknown := [name for name in names if name not in LIMITS]:
        parser.error(f"there is no stage {unknown[0]!r}. Choose from {known}")
    if not options.rehearse:
        find_gpus()
    stages = [
        Stage(name, options.limit or LIMITS[name], commands(name, options.rehearse))
        for name in names
    ]
    return run_stages(stages, os.environ | {"TREADLE_TEST_GPU": str(int(not options.rehearse))})


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except BackendUnavailableError as error:
        sys.exit(str(error))
