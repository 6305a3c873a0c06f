import ast
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from treadle.cpu import kernel_cache, team
from treadle.cpu.vector import primitive

SCRIPT = """
import logging, sys, anyio, treadle
logging.basicConfig(level=logging.INFO)
backend = treadle.registry.create("cpu")
anyio.run(backend.initialize)
print((backend.factory.from_numpy([1.0, 2.0]) + 1).tolist())
assert "numba" not in sys.modules, "this process compiled for itself"
"""


def kernels_compiled(folder):
    environment = os.environ | {"TREADLE_CACHE_DIR": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "[2.0, 3.0]\n"), done.stderr
    return done.stderr.count("Compiled")


def test_kernels_are_compiled_once_and_again_only_if_damaged_or_misplaced(tmp_path):
    assert kernels_compiled(tmp_path) == len(list(tmp_path.glob("*/*.o"))) > 3
    assert kernels_compiled(tmp_path) == 0
    cut, flipped, original, overwritten, *_ = tmp_path.glob("*/*.o")
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\xff")
    shutil.copy(original, overwritten)
    assert kernels_compiled(tmp_path) == 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_folder", lambda: tmp_path)
    return tmp_path


def test_an_entry_made_from_other_source_is_not_used(folder, monkeypatch):
    kernel_cache.write("kernel", b"code")
    assert kernel_cache.read("kernel") == b"code"
    monkeypatch.setattr(kernel_cache, "DIGEST", "another version")
    assert kernel_cache.read("kernel") is None


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "Disk full"), KeyboardInterrupt()])
def test_a_write_that_stops_half_way_leaves_no_file(folder, monkeypatch, error):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise error

    monkeypatch.setattr(Path, "write_bytes", write_half)
    if isinstance(error, OSError):
        kernel_cache.write("kernel", b"code")
    else:
        with pytest.raises(KeyboardInterrupt):
            kernel_cache.write("kernel", b"code")
    assert not list(folder.iterdir())


def test_a_write_that_cannot_take_its_place_leaves_no_draft(folder):
    (folder / "kernel.o").mkdir()
    kernel_cache.write("kernel", b"code")
    assert [path.name for path in folder.iterdir()] == ["kernel.o"]


def result_for_five(kernel):
    cells = np.array([5], np.int64)
    return team.native(kernel)(cells.ctypes.data, None, 0, 0)


def test_closures_of_one_function_are_different_kernels():
    def times(factor):
        def kernel(_, cells, __):
            return cells[0] * factor

        return kernel

    assert [result_for_five(times(factor)) for factor in (2, 3)] == [10, 15]


def test_kernels_that_call_closures_of_one_primitive_are_different():
    def calling(formula):
        return lambda _, cells, __: formula(cells[0])

    def plus(term):
        return primitive(lambda x: x + term)

    assert [result_for_five(calling(plus(term))) for term in (2, 3)] == [7, 8]


def test_a_function_that_is_defined_again_is_compiled_again():
    """As in a notebook, where one name stands for each version in turn."""
    results = []
    for factor in 2, 3:
        exec(f"def redefined(_, cells, __): return cells[0] * {factor}", globals())
        results.append(result_for_five(globals().pop("redefined")))
    assert results == [10, 15]


PLANNING_ONLY = (
    "treadle.core.collector",
    *("treadle.backend", "treadle.engine", "treadle.graph", "treadle.tensors"),
    *("treadle.core.jobs", "treadle.core.layout", "treadle.core.options", "treadle.core.process"),
    *("treadle.quant.rewiring", "treadle.warming"),
)
"""What these give is used before a kernel runs, or reaches it as an argument."""


def test_the_cache_follows_every_module_that_kernels_draw_on():
    package = Path(treadle.__file__).parent
    imported = {
        node.module
        for path in package.glob("cpu/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("treadle.")
    }
    followed = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in kernel_cache.source_files()
    }
    unfollowed = {name for name in imported - followed if not name.startswith(PLANNING_ONLY)}
    assert unfollowed <= {"treadle.quant"}  # Its table of formats yields a `Form`, an argument.
