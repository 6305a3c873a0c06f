"""Compile every op for another processor, and print the assembly: TRIPLE CPU FEATURES FORMAT..."""

import sys

from treadle.cpu import target

target.TARGET = target.Target.named(*sys.argv[1:4])  # Before any kernel module reads it.

from treadle import cli  # noqa: E402
from treadle.cpu import executable, library, plan, team  # noqa: E402
from treadle.cpu.vector import Static, compiler  # noqa: E402
from treadle.cpu.vector.formulas import Compiled  # noqa: E402
from treadle.warming import choices, search  # noqa: E402

covered = set()


def traits(kernel, kinds):
    """What can set a variant's code apart from the code that has been compiled so far."""
    if formulas := [kind.formula for kind in kinds if isinstance(kind, Compiled)]:
        inputs, terms, dtype = formulas[0]
        return {dtype, *inputs, *((term.primitive, inputs[-1].dtype) for term in terms)}
    # A format and a tile are lowered by the same routines in each kernel that takes them.
    statics = tuple(kind for kind in kinds if isinstance(kind, Static))
    plain = [type(kind) if isinstance(kind, Static) else kind for kind in kinds]
    return {kernel, statics, *((kernel, at, kind) for at, kind in enumerate(plain))}


def compile_only(kernel, kinds):
    """Compiling every variant would take too long, so each must bring a new trait."""
    assert library._pickled_by_name((kernel, kinds)), f"{kernel} could not be cached"
    if new := traits(kernel, kinds or ()) - covered:
        covered.update(new)
        print(compiler.machine().emit_assembly(compiler.optimized(kernel, kinds, kernel.__name__)))
    return 0


choices.SIZES, search._RANDOM_STARTS = choices.SIZES[::4], 10  # A quicker, coarser search.
plan.address_of = team.address_of = compile_only
library.fill_cache = lambda variants, processes: [compile_only(*each) for each in variants]
executable.Executable.run = team.Team.start = team.Team.stop = lambda *args: None
team.Team.at_exit = lambda *args: None
cli.main(["warm", "--dtypes", "float16", "--quant-types", *sys.argv[4:]])
print(target.TARGET.isa)
