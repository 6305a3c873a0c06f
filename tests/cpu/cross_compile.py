"""Compile every op for another processor, and print the assembly: TRIPLE CPU FEATURES FORMAT..."""

import sys

import anyio

from treadle.cpu import target

target.TARGET = target.Target.named(*sys.argv[1:4])  # Before any kernel module reads it.

from treadle import DataType, QuantType, registry  # noqa: E402
from treadle.cli import warm  # noqa: E402
from treadle.cpu import executable, kernels, library, plan, team  # noqa: E402
from treadle.cpu.kernels.table import LOWERINGS  # noqa: E402
from treadle.cpu.vector import compiler  # noqa: E402
from treadle.ops import PUBLIC  # noqa: E402

compiled, planned, lower = set(), set(), kernels.lower


def compile_only(kernel, kinds):
    if (kernel, kinds) not in compiled:
        assert library._pickled_by_name((kernel, kinds)), f"{kernel} could not be cached"
        compiled.add((kernel, kinds))
        print(compiler.machine().emit_assembly(compiler.optimized(kernel, kinds, kernel.__name__)))
    return 0


def noting(call, threads):
    planned.add(call.op)
    return lower(call, threads)


plan.address_of = team.address_of = compile_only
executable.Executable.__call__ = team.Team.stop = team.Team.at_exit = lambda *args: None
kernels.lower = noting
backend = registry.create("cpu", threads=1)
anyio.run(backend.initialize)
warm.call_products(backend, DataType.FLOAT16, map(QuantType.parse, sys.argv[4:]))
warm.call_attention(backend, DataType.FLOAT16)
warm.call_the_rest(backend, DataType.FLOAT16)
backend.weights[sys.argv[4].upper()].dequantize()
unplanned = {op for op in LOWERINGS.keys() - planned if op in PUBLIC}
assert not unplanned, unplanned
print(target.TARGET.isa)
