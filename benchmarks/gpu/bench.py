"""What a stage times with, and how it reports: a line for each job, as soon as that is done."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyio.from_thread import BlockingPortal

from benchmarks.gpu.sizes import Sizes
from benchmarks.harness import OURS, race
from treadle.cuda import CudaBackend

if TYPE_CHECKING:
    from benchmarks.gpu.peer import Peer

EAGER, GRAPHS = "PyTorch", "PyTorch with graphs"
HEADING = f"{'':44}{'Treadle':>12}{EAGER:>22}{GRAPHS:>22}"

Work = Callable[[], Any]


@dataclass
class Bench:
    backend: CudaBackend
    portal: BlockingPortal
    """To the event loop, since a race is between plain functions."""
    folder: Path
    """For checkpoints."""
    sizes: Sizes
    peer: "Peer | None" = None
    is_timed: bool = True
    """If not, each job runs once and only failures are printed."""
    has_targets: bool = True
    passed: bool = True

    def say(self, line: str) -> None:
        if self.is_timed:
            print(line, flush=True)

    @contextmanager
    def guard(self, job: str) -> Iterator[str]:
        """Report a failure, and go on to the next job."""
        try:
            yield job
        except Exception:
            self.passed = False
            print(f"{job}: FAILED\n{traceback.format_exc(-8)}", flush=True)

    @contextmanager
    def step(self, job: str) -> Iterator[None]:
        """Say how long something took that is not a race."""
        start = time.perf_counter()
        yield
        self.say(f"{job:44}{time.perf_counter() - start:10.1f} s")

    def race(
        self,
        job: str,
        ours: Work,
        theirs: "Callable[[Peer], Work]",
        repeats: int = 1,
        rate: tuple[float, str] | None = None,
    ) -> dict[str, float]:
        """Seconds for each of the `repeats` in a call. `rate` is the amount in one, and its unit.

        `ours` must wait for the device.
        """
        if not self.is_timed:
            ours()
            return {}
        contenders = {OURS: ours}
        if self.peer is not None:
            with self.guard(f"{job}, in PyTorch"):
                work = theirs(self.peer)
                contenders[EAGER] = self.peer.eager(work)
                if self.peer.has_graphs:
                    contenders[GRAPHS] = self.peer.graph(work)
        seconds = {who: t / repeats for who, t in race(contenders, self.sizes.rounds).items()}
        line = f"{job:44}{_duration(seconds[OURS]):>12}"
        for who in EAGER, GRAPHS:
            cell = "-"
            if who in seconds:
                cell = f"{_duration(seconds[who])} ({seconds[who] / seconds[OURS]:.2f}x)"
            line += f"{cell:>22}"
        self.say(line if rate is None else f"{line}  {rate[0] / seconds[OURS]:,.0f} {rate[1]}")
        return seconds

    def target(self, what: str, ratio: float | None, least: float) -> None:
        if ratio is None or not self.has_targets:
            verdict = "not measured"
        else:
            verdict = f"{ratio:.2f}x, {'met' if ratio >= least else 'MISSED'}"
            self.passed &= ratio >= least
        self.say(f"  Target, {least}x {what}: {verdict}")

    def target_speedup(self, seconds: dict[str, float], over: str, least: float) -> None:
        self.target(over, seconds[over] / seconds[OURS] if over in seconds else None, least)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
