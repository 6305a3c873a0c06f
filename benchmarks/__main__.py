"""Race Treadle against its peers, and print medians as ratios. Run nothing else meanwhile."""

import argparse
import json
import os
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path

SUITES = {
    "generation": "generation:small_model",
    "generation-long": "generation:long_context",
    "generation-1b": "generation:large_model",
    "encoders": "encoders:run",
    "families": "families:run",
    "engine": "engine:run",
    "quantized": "products:quantized",
    "avx2": "products:forced_to_avx2",
    "floats": "products:floats",
    "windows": "sparse:windows",
    "experts": "sparse:experts",
    "large": "ops:large",
    "small": "ops:small",
    "elementwise": "elementwise:run",
    "axes": "axes:large",
    "axes-small": "axes:small",
    "layouts": "ops:layouts",
    "growth": "ops:growth",
    "graphs": "graphs:run",
    "resnet": "vision:resnet",
    "vision": "vision:other_ops",
    "onnx": "onnx_models:run",
    "accuracy": "accuracy:run",
    "startup": "startup:run",
    "serving": "serving:run",
    "http": "http:run",
    "cluster": "cluster:run",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes and data")
    parser.add_argument("--threads", type=int, help="default: the CPU quota")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")

    # Settings that hold NumPy back must go before it loads.
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
        os.environ.pop(name, None)
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "24"  # Or it spins through the next contender's turn.
    import numpy as np
    from threadpoolctl import threadpool_limits

    from benchmarks import limits, report
    from benchmarks.harness import Setting
    from treadle.core.process import cpu_quota
    from treadle.cpu.target import TARGET

    threads = options.threads or cpu_quota()
    threadpool_limits(threads, "blas")
    peaks, rows = limits.measure(threads), {}
    for suite in options.suites or [suite for suite in SUITES if suite != "avx2"]:
        setting = Setting(threads, np.random.default_rng(options.seed), options.rounds)
        rows[suite] = []
        for row in pkgutil.resolve_name(f"benchmarks.{SUITES[suite]}")(setting):
            rows[suite].append(row)
            print(report.line(row, peaks), file=sys.stderr)

    peaks = report.best_seen([peaks, limits.measure(threads)], rows)
    machine = f"{TARGET.cpu} ({TARGET.isa}), {threads} threads, seed {options.seed}"
    print(report.markdown(machine, peaks, rows))
    if options.json:
        results = {suite: [asdict(row) for row in found] for suite, found in rows.items()}
        options.json.write_text(json.dumps({"machine": machine, "limits": peaks, "rows": results}))


main()
