"""The processor that kernels are compiled for: the host's, or what Numba's settings name."""

import os
from dataclasses import dataclass
from typing import Self

import llvmlite.binding as llvm

# Name, the features that it needs, float32 lanes in a register, and how many registers there are.
_INSTRUCTION_SETS = (
    ("avx512-vnni", "avx512f avx512bw avx512dq avx512vl avx512vnni", 16, 32),
    ("avx512", "avx512f avx512bw avx512dq avx512vl", 16, 32),
    ("avx-vnni", "avx2 fma f16c avxvnni", 8, 16),
    ("avx2", "avx2 fma f16c", 8, 16),
    ("arm-dotprod", "dotprod", 4, 32),
    ("portable", "", 4, 16),
)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    isa: str
    lanes: int
    registers: int

    @classmethod
    def named(cls, triple: str, cpu: str, features: str) -> Self:
        if cpu.startswith("apple-m"):  # LLVM reports no features on macOS.
            features = ",".join(filter(None, [features, "+dotprod"]))
        enabled = {flag[1:] for flag in features.split(",") if flag.startswith("+")}
        isa, _, lanes, registers = next(
            level for level in _INSTRUCTION_SETS if enabled >= set(level[1].split())
        )
        return cls(triple, cpu, features, isa, lanes, registers)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_bfloat_dot(self) -> bool:
        """Whether it multiplies bfloat16 pairs faster than it would their float32 values.

        Only AMD's processors do, and only they have SSE4a. Intel's take twice as long.
        """
        return self.lanes == 16 and {"+avx512bf16", "+sse4a"} <= set(self.features.split(","))


def _host_features() -> str:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return ""
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features.update({name: False for name in features if name.startswith(("avx", "f16c"))})
    return str(features.flatten())


def _from_settings() -> Target:
    # Read as `numba.config` reads them, which would take half a second to import.
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    generic = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if generic else _host_features())
    return Target.named(llvm.get_process_triple(), cpu, features)


TARGET = _from_settings()
