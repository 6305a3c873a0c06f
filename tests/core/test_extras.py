import importlib
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import treadle

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def pins(texts):
    """Names and versions, with Treadle's own extras spelled out."""
    found = set()
    for each in map(Requirement, texts):
        if each.name == "treadle":
            found = found.union(*(pins(PROJECT["optional-dependencies"][x]) for x in each.extras))
        else:
            found.add((canonicalize_name(each.name), each.specifier))
    return found


@pytest.mark.parametrize(
    ("module", "extra", "absent"),
    [
        ("treadle.models", "models", "tokenizers"),
        ("treadle.models.onnx", "onnx", "onnx"),
        ("treadle.server", "server", "fastapi"),
        ("treadle.serving.cluster", "ray", "ray"),
        ("treadle.serving.metrics", "prometheus", "prometheus_client"),
        ("treadle_testkit.checkpoints", "models", "safetensors"),
    ],
)
def test_an_import_without_its_extra_gives_the_command_that_installs_it(
    module, extra, absent, monkeypatch
):
    monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"^{module} needs .* {absent} is not") as caught:
        importlib.import_module(module)
    assert isinstance(caught.value, treadle.TreadleError)
    pip, install, *packages = shlex.split(str(caught.value).partition("Run: ")[2])
    assert (pip, install) == ("pip", "install")
    assert pins(packages) == pins([f"treadle[{extra}]"])
