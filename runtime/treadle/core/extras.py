"""What needs an extra, and what to say when its packages are not installed."""

import os
import re
from importlib.util import find_spec

from treadle_interfaces import UnsupportedError

_MODELS = "huggingface_hub", "jinja2", "tokenizers", "tqdm"
_PACKAGES = {
    "models": _MODELS,
    "onnx": (*_MODELS, "onnx"),
    "server": (*_MODELS, "fastapi", "prometheus_client", "uvicorn"),
}


def require_extra(extra: str, user: str = "this command") -> None:
    """Checked up front, since some packages are imported only after a long download."""
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        raise UnsupportedError(
            f"{user} needs {', '.join(missing)}. "
            f"In a clone of Treadle, run: pip install '.[{extra}]'"
        )


def names_onnx(source: object) -> bool:
    """Whether it is the path or the Hub name of an ONNX file. This needs no extra to tell."""
    if not isinstance(source, str | os.PathLike) or os.path.isdir(source):
        return False
    return re.search(r"\.onnx(@[\w.+/-]+)?$", os.fsdecode(source), re.IGNORECASE) is not None
