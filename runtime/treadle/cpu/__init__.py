"""The CPU backend. Its kernels are not imported until `initialize`."""

from treadle.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
