"""One stage, in a process of its own."""

import argparse
import faulthandler
import importlib.util
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from benchmarks.gpu import models, ops, smoke
from benchmarks.gpu.bench import HEADING, Bench
from benchmarks.gpu.processes import ROOT
from benchmarks.gpu.sizes import TINY, Sizes
from treadle.cuda import CudaBackend

STAGES = {
    "smoke": smoke.run,
    "products": ops.products,
    "attention": ops.attention,
    "llama-8b": models.llama_8b,
    "llama-1b": models.llama_1b,
    "encoder": models.encoder,
}


def install_stand_in() -> None:
    import pytest

    sys.path.append(str(ROOT / "tests"))
    importlib.import_module("cuda.stand_in").install(pytest.MonkeyPatch())


def find_peer(rehearse: bool) -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    from benchmarks.gpu.peer import Peer

    if rehearse:
        return Peer("cpu")
    return Peer("cuda") if torch.cuda.is_available() else None


def shallow(sizes: Sizes) -> Sizes:
    """Two layers take the same kernels as any more."""
    shapes = {name: getattr(sizes, name) for name in ("llama_8b", "llama_1b", "encoder")}
    return sizes._replace(**{n: s._replace(layers=min(s.layers, 2)) for n, s in shapes.items()})


def main(name: str, rehearse: bool, untimed: bool) -> bool:
    sizes = TINY if rehearse else Sizes()
    if untimed:
        sizes = shallow(sizes)
    with (
        tempfile.TemporaryDirectory() as folder,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(CudaBackend()) as backend,
    ):
        bench = Bench(
            backend, portal, Path(folder), sizes, is_timed=not untimed, has_targets=not rehearse
        )
        if name != "smoke" and not untimed:
            with bench.guard("Starting PyTorch"):
                bench.peer = find_peer(rehearse)
            bench.say(HEADING)
        with bench.guard(name):
            STAGES[name](bench)
    return bench.passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STAGES)
    parser.add_argument("--rehearse", action="store_true", help="on the stand-in, at tiny sizes")
    parser.add_argument("--untimed", action="store_true", help="only to compile its kernels")
    options = parser.parse_args()
    faulthandler.enable()
    faulthandler.register(signal.SIGINT, chain=True)  # At the time limit, say where it was.
    if options.rehearse:
        install_stand_in()
    sys.exit(not main(**vars(options)))
