"""The extras resolve beside what users already have. This reads the package index's metadata."""

import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.integration


def resolve(*requirements):
    """The versions that would be installed on Linux, where PyTorch pins its Triton."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", "--no-annotate"]
    command += ["--python-platform", "x86_64-manylinux_2_28"]
    done = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pins = (line.split("==") for line in done.stdout.splitlines() if "==" in line)
    return {name: Version(version) for name, version in pins}


def treadle(extras):
    return f"treadle[{extras}] @ {ROOT.as_uri()}"


def test_the_examples_resolve_beside_the_newest_transformers():
    newest = resolve("transformers")["transformers"]
    assert resolve(treadle("examples"), "transformers")["transformers"] == newest


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
@pytest.mark.parametrize("torch", ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"])
def test_cuda_resolves_beside_pytorch_with_the_triton_that_it_pins(extra, torch):
    pinned = resolve(f"torch=={torch}.*")["triton"]
    assert resolve(treadle(extra), f"torch=={torch}.*")["triton"] == pinned


def test_the_extras_for_contributors_resolve_together():
    assert {"torch", "triton", "pytest"} <= resolve(treadle("dev,bench,cuda13")).keys()
