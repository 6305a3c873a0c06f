import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
def test_the_examples_and_the_first_command_work_from_wheels_outside_the_checkout(tmp_path):
    def run(*command, **settings):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        clean |= settings
        done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for example in "service", "third_party_backend":
        shutil.copytree(ROOT / "examples" / example, tmp_path / example)
    run(sys.executable, "-m", "venv", "venv")
    python = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(python, "-m", "pip", "wheel", "--no-deps", ROOT, "./third_party_backend")
    run(python, "-m", "pip", "install", "--no-compile", "pytest", *tmp_path.glob("*.whl"))
    assert str(tmp_path) in run(python, "-c", "import treadle; print(treadle.__file__)")
    output = run(python, "-m", "pytest", "-v", "-W", "error", "service", "third_party_backend")
    for backend in "mock", "cpu", "tiny":
        assert f"{backend}] PASSED" in output or f"{backend}-asyncio] PASSED" in output

    (wheel,) = tmp_path.glob("treadle-*.whl")
    run(python, "-m", "pip", "install", "--no-compile", f"{wheel}[models]")
    command = python.with_name("treadle"), "generate", "What is the capital of France?"
    no_compiler = {"PATH": str(python.parent)}
    assert run(*command, **no_compiler).startswith("The capital of France is Paris.")
