"""A GPU made of NumPy memory and Triton's interpreter.

Only CuPy and the last step of compiling are replaced. All of `treadle.cuda` runs as it is, its
driver module and its kernels' source included.
"""

import os
import sys

ON_HARDWARE = os.environ.get("TREADLE_TEST_GPU") == "1"


def install(monkeypatch, **options):
    """Put a `Machine` in CuPy's place, and return it."""
    from cuda.stand_in import fake_cupy
    from cuda.stand_in.machine import Machine
    from treadle.cuda import compiler

    machine = Machine(**options)
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy.module(machine))
    monkeypatch.setattr(compiler, "build", machine.build)
    return machine
