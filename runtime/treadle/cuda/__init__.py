"""The CUDA backend: CuPy drives the device, and the kernels are Triton.

Neither is imported until the backend is asked about its device.
"""

from treadle.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
