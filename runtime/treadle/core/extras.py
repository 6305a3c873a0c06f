"""What needs an extra, and what to say when its packages are not installed."""

import os
import re
from importlib.util import find_spec

from treadle_interfaces import UnsupportedError

_MODELS = {
    "huggingface_hub": ">=2",
    "jinja2": ">=3.1.6",
    "llguidance": ">=1.9",
    "safetensors": "",
    "tokenizers": "~=0.23.1",
    "tqdm": "",
}
_PROMETHEUS = {"prometheus_client": ">=0.21"}
_EXTRAS = {
    "models": _MODELS,
    "onnx": _MODELS | {"onnx": ">=1.19"},
    "prometheus": _PROMETHEUS,
    "ray": {"ray": "~=2.61.0"},
    "server": _MODELS | _PROMETHEUS | {"fastapi": ">=0.170", "uvicorn": ""},
}
"""As in `pyproject.toml`. An editable install's own metadata may be older than its code."""


class MissingExtraError(UnsupportedError, ModuleNotFoundError):
    """An `except ImportError` around an optional import catches it too."""


def require_extra(extra: str, needed_by: str = "this command") -> None:
    """Checked up front, since some packages are imported only after a long download.

    The cure names the extra's packages, so it works whether Treadle came as a wheel, a git URL or
    a clone.
    """
    packages = _EXTRAS[extra]
    if missing := [name for name in packages if find_spec(name) is None]:
        wanted = " ".join(f'"{name}{versions}"' for name, versions in packages.items())
        raise MissingExtraError(
            f"{needed_by} needs the extra '{extra}', and {missing[0]} is not installed. "
            f"Run: pip install {wanted}"
        )


def names_onnx(source: object) -> bool:
    """Whether it is the path or the Hub name of an ONNX file. This needs no extra to tell."""
    if not isinstance(source, str | os.PathLike) or os.path.isdir(source):
        return False
    return re.search(r"\.onnx(@[\w.+/-]+)?$", os.fsdecode(source), re.IGNORECASE) is not None
