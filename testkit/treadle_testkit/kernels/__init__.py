"""The mock's ops, in NumPy. Each takes its op's checked arguments, with floats as float32.

Each module of this package holds one group of ops, and names their kernels in its `KERNELS`.
Only an elementwise op's floats keep their own dtype. An op that has a composition needs no kernel.
"""

from importlib import import_module
from pkgutil import iter_modules

from treadle_testkit.arrays import Kernels

KERNELS: Kernels = {
    name: kernel
    for group in iter_modules(__path__)
    for name, kernel in import_module(f"{__name__}.{group.name}").KERNELS.items()
}
