"""What a backend's author writes. Checks, lifecycle, memory and graphs are all done above it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle.core.jobs import Job, current
from treadle.core.layout import AnyLayout, CacheLayout, Layout, PackedLayout, QuantLayout, dense
from treadle.core.process import host_memory
from treadle.ops import Call
from treadle.quant import row_nbytes
from treadle.quant.form import Bytes
from treadle.tensors import dlpack, host
from treadle.tensors.memory import Block
from treadle.tensors.tensor import CPU, Quantized, Tensor
from treadle.warming import Family, Types, usual_calls
from treadle_interfaces import (
    BackendCapabilities,
    DataType,
    DeviceError,
    KernelManager,
    TreadleError,
    UnsupportedError,
)

Operands: TypeAlias = Sequence[Any]
"""A call's tensors in argument order, then its outputs, then its scratch if it has any."""

BLOCK_ROWS = 256
"""`upload_blocks` is given rows from a multiple of this."""


class Program(NamedTuple):
    """Computes one op for operands of fixed layouts. Any thread may run it at any time."""

    run: Callable[[Operands, Job], None]
    scratch: int = 0
    """Bytes of working memory, which arrive as a uint8 tensor."""

    def writes(self, call: Call) -> tuple[Layout, ...]:
        """The layouts of its operands after the inputs."""
        if not self.scratch:
            return call.outputs
        return *call.outputs, dense((self.scratch,), DataType.UINT8)


class Launch(NamedTuple):
    """One step of a graph."""

    call: Call
    program: Program
    operands: Operands


class Engine(ABC):
    """Drives one device. The defaults suit any device whose memory the host can address."""

    name: str
    device = CPU
    tensor_type = Tensor
    kernels: KernelManager | None = None
    keeps_order = False
    """Whether a graph must run its ops in the order in which they were called."""
    joins_neighbours = False
    """Whether `takes` is also offered `fused.FEED` and `fused.ROPE_WRITE`."""
    extensions: frozenset[str] = frozenset()
    """Which of `EXTENSIONS`, such as "attention.window", its programs honour."""

    @property
    def device_name(self) -> str:
        return str(self.device)

    @abstractmethod
    def capabilities(self) -> BackendCapabilities:
        """Works before `open`. Raises `BackendUnavailableError` if the engine cannot run here."""

    @abstractmethod
    def prepare(self, call: Call) -> Program | None:
        """The program for a checked call. It is asked for once per distinct call, and kept.

        None leaves the call to its op's composition.
        """

    def matrix_packing(self, weight: Layout) -> PackedLayout | None:
        """How `weights.pack` should rearrange a float matrix that only `linear` will read."""
        return None

    def packing(self, call: Call) -> PackedLayout | None:
        """The layout in which it wants a call's `weight`, if not the one that the weight has.

        The engine is then given a `pack` call, and this call again with the result as its weight.
        """
        return None

    def takes(self, call: Call) -> bool:
        """Whether `prepare` has a program for a fused call. If not, its parts stay apart."""
        return False

    def open(self) -> None:  # noqa: B027
        """Take hold of `self.device`. If this raises, `close` follows."""

    def close(self) -> None:  # noqa: B027
        """Let go of the device. Live tensors keep their blocks."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for launched work, and raise any error that it met."""

    def status(self) -> dict[str, Any]:
        return {}

    def warm(self, layout: AnyLayout) -> None:  # noqa: B027
        """Compile what a newly loaded weight will need."""

    def begin_composition(self, call: Call, inputs: Operands) -> None:  # noqa: B027
        """A call that `prepare` declined is about to run as other ops, outside any graph."""

    def precompile(self, families: Sequence[Family], types: Types) -> None:
        """For `treadle warm`: compile what these ops will need. The default tries usual sizes."""
        supported = self.capabilities().supported_dtypes
        for family in families:
            for call in usual_calls(family, types):
                current.job.checkpoint()
                layouts = *call.inputs, *call.outputs
                dtypes = {each.dtype for each in layouts if not isinstance(each, QuantLayout)}
                is_known = dtypes <= supported and self.extensions.issuperset(call.extensions)
                if is_known and (not call.parts or self.takes(call)):
                    self.prepare(call)

    def begin_replay(self) -> None:  # noqa: B027
        """A graph's launches are about to run."""

    def link(self, launches: Sequence[Launch]) -> Callable[[Job], None]:
        """Join launches that follow each other in a graph, and whose addresses never change."""
        return partial(_run_in_turn, launches)  # A closure would live on in an error's traceback.

    def memory(self) -> tuple[int, int]:
        """The device's total and free bytes."""
        return host_memory()

    def allocate(self, nbytes: int, lasting: bool) -> Block:
        """64-byte-aligned memory, or `MemoryError`. Weights and caches are `lasting`."""
        return host.allocate(nbytes, lasting)

    def stored_nbytes(self, layout: QuantLayout | CacheLayout) -> int:
        """The size of one quantized matrix, or of a cache, in this engine's layout."""
        if isinstance(layout, QuantLayout):
            return layout.shape[0] * row_nbytes(layout.qtype, layout.shape[1])
        return (prod(layout.shape) + prod(layout.value_shape)) * layout.dtype.itemsize

    def upload(self, tensor: Tensor, array: NDArray[Any]) -> None:
        """Fill a tensor from any array of its shape, converting as NumPy does.

        Treadle passes only contiguous tensors. This default takes any strides.
        """
        target = host.view(tensor)
        with nullcontext() if array.dtype == target.dtype else np.errstate(all="ignore"):
            target[...] = array

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return host.view(tensor).copy()

    def upload_blocks(self, matrix: Quantized, first_row: int, blocks: Bytes) -> None:
        """Store contiguous `[rows, bytes]` GGUF blocks. Threads may do so side by side."""
        start = first_row * blocks.shape[1]
        host.raw(matrix)[start : start + blocks.size] = blocks.reshape(-1)

    def download_blocks(self, matrix: Quantized) -> Bytes:
        return host.raw(matrix).copy()

    def import_dlpack(self, source: Any) -> tuple[Layout, Block, bool]:
        """Share a tensor that is on this device: its layout, memory, and if it is read-only."""
        try:
            array = dlpack.to_array(source)
        except TreadleError:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedError(f"from_dlpack: cannot share this tensor: {error}") from error
        if not array.flags.aligned:
            raise UnsupportedError("from_dlpack: the data is misaligned. Copy it with from_numpy")
        return *host.describe(array), not array.flags.writeable

    def export_dlpack(self, tensor: Tensor, **options: Any) -> Any:
        """Only for devices other than the CPU."""
        raise DeviceError(f"__dlpack__: {self.name} cannot export. Copy with to_numpy()")


def _run_in_turn(launches: Sequence[Launch], job: Job) -> None:
    for launch in launches:
        job.checkpoint()
        launch.program.run(launch.operands, job)
