"""The CPU backend's options, capabilities and engine."""

from __future__ import annotations

import platform
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from treadle.backend import Backend
from treadle.core.jobs import Job
from treadle.core.layout import MAX_DIMS, AnyLayout, CacheLayout, Layout, PackedLayout, QuantLayout
from treadle.core.options import Options
from treadle.core.process import cpu_quota
from treadle.core.sizes import ALIGNMENT
from treadle.cpu.target import TARGET
from treadle.engine import EXTENSIONS, Engine, Launch, Program
from treadle.engine.planning import has_planner
from treadle.ops import PUBLIC, Call
from treadle.quant import FORMATS
from treadle.quant.form import Bytes
from treadle.tensors.tensor import CPU, Quantized
from treadle_interfaces import BackendCapabilities, DataType, Device, DeviceError, DeviceLike

if TYPE_CHECKING:
    from treadle.cpu.team import Team
    from treadle.warming import Family, Types

_COMPILER_BYTES = 768 << 20
"""What a process that compiles can grow to over a whole `treadle warm`."""


class CpuOptions(Options):
    threads: PositiveInt | None = None
    """The most threads that one op uses. The default, and the cap, is the process's CPU quota."""


class CpuBackend(Backend):
    def __init__(self, device: DeviceLike | None = None, **options: Any) -> None:
        if device is not None and Device(device) != CPU:
            raise DeviceError(f"cpu: this backend cannot drive {device}")
        settings, quota = CpuOptions.read("cpu", **options), cpu_quota()
        super().__init__(CpuEngine(min(settings.threads or quota, quota)), settings.memory_limit)


class CpuEngine(Engine):
    name = "cpu"
    extensions = EXTENSIONS
    team: Team

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._stop_team: Callable[[], object] = lambda: None

    @property
    def device_name(self) -> str:
        return f"{TARGET.cpu} ({TARGET.isa})"

    def capabilities(self) -> BackendCapabilities:
        return BackendCapabilities(
            supported_dtypes=frozenset(DataType),
            supported_devices=(CPU,),
            supported_quant_types=frozenset(FORMATS),
            supported_ops=frozenset(PUBLIC),
            max_tensor_dims=MAX_DIMS,
            memory_alignment=ALIGNMENT,
            total_memory=self.memory()[0],
            architecture=platform.machine(),
            extra={
                "batch_invariant": True,
                "fast_bfloat16": TARGET.has_bfloat_dot,
                **self.status(),
            },
            supports_flash_attention=True,
            supports_graphs=True,
        )

    def status(self) -> dict[str, Any]:
        return {"instruction_set": TARGET.isa, "threads": self.threads}

    def open(self) -> None:
        from treadle.cpu import executable, kernels, team

        self._kernels, self._executables = kernels, executable
        team.native(team.run_plan)
        self.team = team.Team(self.threads)
        self._stop_team = weakref.finalize(self, self.team.stop)
        self.team.start()

    def close(self) -> None:
        self._stop_team()

    def prepare(self, call: Call) -> Program | None:
        if not has_planner(call, self._kernels.LOWERINGS):
            return None
        return self._executables.program_of(self._kernels.lower(call, self.threads), self.team)

    def matrix_packing(self, weight: Layout) -> PackedLayout | None:
        return self._kernels.filters.matrix_packing(weight)

    def packing(self, call: Call) -> PackedLayout | None:
        return self._kernels.filters.packing(call)

    def takes(self, call: Call) -> bool:
        return self._kernels.fused.takes(call)

    def link(self, launches: Sequence[Launch]) -> Callable[[Job], None]:
        return partial(self._executables.linked(launches, self.team).run, ())

    def warm(self, layout: AnyLayout) -> None:
        self._kernels.warm(layout)

    def precompile(self, families: Sequence[Family], types: Types) -> None:
        from treadle.cpu import library, variants

        needed = variants.of_families(families, types)
        _, free_bytes = self.memory()
        library.fill_cache(needed, max(1, min(self.threads, free_bytes // _COMPILER_BYTES)))

    def stored_nbytes(self, layout: QuantLayout | CacheLayout) -> int:
        if isinstance(layout, QuantLayout):
            return self._kernels.repack.stored_nbytes(layout)
        return super().stored_nbytes(layout) + self._kernels.cache.SLACK

    def upload_blocks(self, matrix: Quantized, first_row: int, blocks: Bytes) -> None:
        self._kernels.repack.upload(matrix, first_row, blocks)

    def download_blocks(self, matrix: Quantized) -> Bytes:
        return self._kernels.repack.download(matrix)
