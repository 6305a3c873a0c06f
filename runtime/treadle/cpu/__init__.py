"""The CPU backend. Numba is not imported until `initialize`."""

from treadle.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
