"""What a command says when the packages of its extra are not installed."""

from importlib.util import find_spec

from treadle_interfaces import UnsupportedError

_MODELS = "huggingface_hub", "jinja2", "tokenizers", "tqdm"
_PACKAGES = {"models": _MODELS, "server": (*_MODELS, "fastapi", "prometheus_client", "uvicorn")}


def require_extra(extra: str) -> None:
    """Checked up front, since some packages are imported only after a long download."""
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        raise UnsupportedError(
            f"this command needs {', '.join(missing)}. "
            f"In a clone of Treadle, run: pip install '.[{extra}]'"
        )
