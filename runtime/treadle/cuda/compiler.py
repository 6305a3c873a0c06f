"""Compile Triton kernels for a named architecture, which needs neither a GPU nor PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.core.trees import map_leaves
from treadle.cuda.driver import Gpu
from treadle_interfaces import KernelError

HIDDEN_ARGUMENTS = np.uint64(0), np.uint64(0)
"""Triton appends two scratch pointers to every kernel's parameters. No kernel here uses them."""

WARP = 32


@dataclass(frozen=True)
class Parameter:
    """An argument that is passed at launch, with a type such as "i32" or "*fp16"."""

    type: str


@dataclass(frozen=True)
class Constant:
    """An argument that is compiled in."""

    value: Any


class Variant(NamedTuple):
    """All that decides a kernel's machine code."""

    kernel: Any
    arguments: tuple[Any, ...]
    """In the kernel's order: parameters, constants, and tuples of them."""
    aligned: tuple[bool, ...]
    """Whether 16 divides each parameter. Wide loads depend on it, and nothing checks it later."""
    warps: int
    stages: int
    registers: int | None
    """For each thread. Left to choose, the assembler may spill a few to fit one more program."""


class Binary(NamedTuple):
    name: str
    cubin: bytes
    ptx: str
    shared_memory: int


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(tree, tuple):
        for at, item in enumerate(tree):
            yield from leaves(item, (*path, at))
    else:
        yield path, tree


def check_hidden_arguments(ptx: str, own_parameters: int) -> None:
    """An untested Triton may hide more or fewer, and a launch would then pass it garbage."""
    signature = ptx.partition(".entry")[2].partition(")")[0]
    hidden = signature.count(".param ") - own_parameters
    if hidden != len(HIDDEN_ARGUMENTS):
        raise KernelError(
            f"cuda: this Triton gives kernels {hidden} hidden arguments, but Treadle passes "
            f"{len(HIDDEN_ARGUMENTS)}. Install a version that Treadle's CUDA extra allows"
        )


def match_assembler(gpu: Gpu) -> None:
    """A driver cannot load what the assembler of a later major version of CUDA makes.

    Triton brings two assemblers, and from 3.9 takes CUDA 13's for Hopper whatever the driver.
    The choice holds for the whole process, as the driver does.
    """
    from triton import knobs
    from triton.backends.nvidia.compiler import get_ptxas, get_ptxas_version

    def fits(assembler: Any) -> bool:
        return int(assembler.version.split(".")[0]) <= gpu.cuda

    if fits(get_ptxas(gpu.capability)):
        return
    older = knobs.nvidia.ptxas
    if not fits(older):
        raise KernelError(
            f"cuda: Triton's assembler is from CUDA {older.version}, but the driver is for CUDA "
            f"{gpu.cuda}. Update the driver, or set TRITON_PTXAS_PATH to a ptxas of CUDA {gpu.cuda}"
        )
    knobs.nvidia.ptxas_blackwell = older.path
    get_ptxas_version.cache_clear()  # Triton's cache on disk is keyed by it.


def build(variant: Variant, gpu: Gpu) -> Binary:
    """Triton keeps the result on disk. The pipeline is as deep as shared memory allows."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    match_assembler(gpu)
    kernel, found = variant.kernel, list(leaves(variant.arguments))
    types = map_leaves(lambda leaf: getattr(leaf, "type", "constexpr"), variant.arguments)
    constants = {path: leaf.value for path, leaf in found if isinstance(leaf, Constant)}
    parameters = (path for path, leaf in found if isinstance(leaf, Parameter))
    hints = {
        path: [["tt.divisibility", 16]]
        for path, aligned in zip(parameters, variant.aligned, strict=True)
        if aligned
    }
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, hints)
    options = {
        "num_warps": variant.warps,
        "maxnreg": variant.registers,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,
    }
    target = GPUTarget("cuda", gpu.capability, WARP)
    for stages in range(variant.stages, 0, -1):
        try:
            compiled = triton.compile(source, target, options | {"num_stages": stages})
        except Exception as error:
            raise KernelError(f"cuda: Triton did not compile {source.name}: {error}") from error
        metadata, ptx = compiled.metadata, compiled.asm["ptx"]
        check_hidden_arguments(ptx, len(variant.aligned))
        assert metadata.global_scratch_size == metadata.profile_scratch_size == 0
        if metadata.shared <= gpu.shared_memory:
            return Binary(metadata.name, compiled.asm["cubin"], ptx, metadata.shared)
    raise KernelError(
        f"cuda: {source.name} needs {metadata.shared} bytes of shared memory, "
        f"but {gpu.name} has {gpu.shared_memory}"
    )
