"""A pytest plugin that runs the kernels for bfloat16 pairs on any processor.

It replaces only the instruction, by the two multiply-adds that define it. The kernel cache must be
one that nothing else uses.
"""

from llvmlite import ir

from treadle.cpu.compiler_process import CompilerProcess
from treadle.cpu.target import Target
from treadle.cpu.vector import LANES, Tile, bfloat, fma
from treadle.cpu.vector.tile import I32, emit


def dot_pairs(name, result, total, *sides):
    lanes = [Tile("int32", [[emit().bitcast(side, ir.VectorType(I32, LANES))]]) for side in sides]
    second = ((lane >> 16 << 16).bits_as("float32") for lane in lanes)
    first = ((lane << 16).bits_as("float32") for lane in lanes)
    return fma(*first, fma(*second, Tile("float32", [[total]]))).value


bfloat.intrinsic = dot_pairs
Target.has_bfloat_dot = True
CompilerProcess.compile = lambda *args: None  # Another process would not have these changes.
