"""Kernels are compiled in a child process, which neither holds up nor outlives its parent."""

import os
import pickle
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import treadle
from treadle.core.jobs import Job, current
from treadle.cpu import compiler_process, kernel_cache, team
from treadle.cpu.compiler_process import CompilerProcess

PATIENCE = 120
SMALL_KERNEL = pickle.dumps((team.dismiss, None))


@pytest.fixture
def compiler():
    compiler = CompilerProcess()
    yield compiler
    compiler._stop()


def compiles(compiler, symbol):
    return symbol.encode() in compiler.compile(symbol, SMALL_KERNEL)


class CancelledWhileWaiting(Job):
    """Is cancelled just after its first look."""

    def checkpoint(self):
        super().checkpoint()
        self.cancel()


def test_a_cancel_ends_the_wait_and_the_next_caller_gets_the_work(compiler):
    def wait_and_be_cancelled():
        current.job = CancelledWhileWaiting()
        compiler.compile("second", SMALL_KERNEL)

    assert compiles(compiler, "first")
    child = psutil.Process(compiler._process.pid)
    child.suspend()
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(wait_and_be_cancelled).exception(PATIENCE)
    assert isinstance(error, treadle.JobCancelledError)
    child.resume()
    assert b"second" in compiler.compile("second", b"This is never read.")


def test_it_ends_when_idle_and_starts_again_when_needed(compiler, monkeypatch):
    assert compiles(compiler, "first")
    child, thread = psutil.Process(compiler._process.pid), compiler._thread
    monkeypatch.setattr(compiler_process, "_IDLE_SECONDS", 0)
    assert compiles(compiler, "second")
    thread.join(PATIENCE)
    assert not thread.is_alive()
    assert not child.is_running()
    assert compiles(compiler, "third")


def test_it_outlasts_a_bad_kernel_and_is_replaced_if_killed(compiler):
    assert compiler.compile("mistyped", pickle.dumps((team.dismiss, ("float64",)))) is None
    compiler._process.kill()
    compiler._process.wait()
    assert compiles(compiler, "after")


def test_it_declines_to_compile_from_other_source_than_its_parents(compiler, monkeypatch, caplog):
    monkeypatch.setattr(kernel_cache, "DIGEST", "an older version")
    assert compiler.compile("first", SMALL_KERNEL) is None
    assert compiler.compile("second", SMALL_KERNEL) is None
    assert caplog.text.count("could not import the same Treadle") == 1


def test_where_python_is_embedded_kernels_are_compiled_in_place(tmp_path):
    script = """
import sys
sys.executable = "/usr/bin/uwsgi"
from treadle.cpu import library, team
assert library.address_of(team.dismiss, None)
"""
    environment = os.environ | {"TREADLE_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"Compiling in this process" in done.stderr
    assert len(list(tmp_path.glob("*/*.o"))) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="waits on a pidfd")
def test_it_ends_with_its_parent_while_a_fork_lives_on_and_compiles(tmp_path):
    script = """
import os, signal, sys
from treadle.cpu import compiler_process, library, team
compiler_process._IDLE_SECONDS = 3600
library.address_of(team.dismiss, None)
print(library._compiler_process._process.pid, flush=True)
sys.stdin.readline()
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
sys.stdin.readline()
print(bool(library.address_of(team.help_out, None)), "numba" in sys.modules)
"""
    environment = os.environ | {"TREADLE_CACHE_DIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as parent:
        ended = os.pidfd_open(int(parent.stdout.readline()))
        print(file=parent.stdin, flush=True)
        assert select.select([ended], [], [], PATIENCE)[0]
        os.close(ended)
        assert parent.communicate("\n", PATIENCE)[0] == "True False\n"
