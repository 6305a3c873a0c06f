"""Kernels are assembled by a version of CUDA that the driver can load."""

import os
import subprocess
import sys

import pytest

from treadle.cuda import CudaBackend, compiler
from treadle_interfaces import KernelError

BUILD_FOR_EACH_DRIVER = """
from treadle.core.layout import dense
from treadle.cuda import compiler, driver, kernels
from treadle.ops import PUBLIC
from treadle_interfaces import DataType

x = dense((64, 64), DataType.FLOAT16)
for cuda in 13, 12:
    gpu = driver.Gpu(0, "H100", 90, 80 << 30, 132, 227 << 10, cuda)
    (step,) = kernels.plan_call(PUBLIC["matmul"].check(x, x, False), gpu).steps
    binary = compiler.build(step.variant, gpu)
print(binary.cubin[8])
"""
CUDA_12_ABI = 7
"""In the ELF header of a kernel for sm_90. CUDA 13 writes 8."""


def test_hopper_on_a_cuda_12_driver_gets_cuda_12_code_even_if_13s_is_cached():
    command = [sys.executable, "-c", BUILD_FOR_EACH_DRIVER]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert int(subprocess.check_output(command, env=environment)) == CUDA_12_ABI


def test_if_no_assembler_fits_the_driver_the_cure_is_named(machine, monkeypatch, tmp_path):
    (ptxas := tmp_path / "ptxas").write_text("#!/bin/sh\necho 'release 13.1, V13.1.80'")
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    compiler.match_assembler(CudaBackend().engine.gpu)
    machine.driver_version = machine.runtime_version = 12090
    with pytest.raises(KernelError, match=r"from CUDA 13\.1.*for CUDA 12.*TRITON_PTXAS_PATH"):
        compiler.match_assembler(CudaBackend().engine.gpu)
