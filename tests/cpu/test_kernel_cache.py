import os
import subprocess
import sys

SCRIPT = """
import logging, anyio, treadle
logging.basicConfig(level=logging.INFO)
backend = treadle.registry.create("cpu")
anyio.run(backend.initialize)
print((backend.factory.from_numpy([1.0, 2.0]) + 1).tolist())
"""


def kernels_compiled(folder):
    environment = os.environ | {"TREADLE_CACHE_DIR": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "[2.0, 3.0]\n", done.stderr
    return done.stderr.count("Compiled")


def test_kernels_are_compiled_once_and_again_only_if_damaged(tmp_path):
    assert kernels_compiled(tmp_path) == len(list(tmp_path.glob("*/*.o"))) > 2
    assert kernels_compiled(tmp_path) == 0
    cut, flipped, *_ = tmp_path.glob("*/*.o")
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\xff")
    assert kernels_compiled(tmp_path) == 2
