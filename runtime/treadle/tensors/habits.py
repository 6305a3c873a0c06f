"""What people bring from NumPy and PyTorch that a tensor lacks, each with what to use instead."""

from typing import Any, NoReturn

from treadle_interfaces import UnsupportedError

_IMMUTABLE = "No op changes a tensor, so use the one that returns a new one:"

_INSTEAD = {
    "astype type float half bfloat16 double int long bool": 'Use to_dtype, as in to_dtype("int32")',
    "to": "Use to_dtype(dtype) or to_device(backend)",
    "cuda": "Use to_device(backend)",
    "cpu": "Use to_cpu()",
    "numpy": "Use to_numpy()",
    "clone copy contiguous": "Use backend.factory.from_tensor(x)",
    "detach backward grad requires_grad requires_grad_": "Treadle has no gradients. Leave it out",
    "dim": "Use ndim",
    "numel": "Use size",
    "flatten ravel": "Use reshape(-1)",
    "t": "Use T",
    "unsqueeze": "Use x[None], or backend.ops.expand_dims(x, axis)",
    "expand expand_as": "Use backend.ops.broadcast_to(x, shape)",
    "swapaxes": "Use backend.ops.transpose(x, axis0, axis1)",
    "chunk": "Use backend.ops.split(x, sizes, axis)",
    "repeat": "Use backend.ops.repeat for each element, or backend.ops.tile for the whole",
    "repeat_interleave": "Use backend.ops.repeat(x, repeats, axis)",
    "gather": "Use backend.ops.take_along_axis(x, indices, axis)",
    "index_select": "Use backend.ops.take(x, indices, axis)",
    "masked_fill": "Use backend.ops.where(mask, value, x)",
    "clamp": "Use backend.ops.clip(x, min, max)",
    "cumsum": "Use backend.ops.cumulative_sum(x, axis)",
    "topk": "Use backend.ops.top_k(x, k)",
    "std": "Use backend.ops.sqrt(backend.ops.var(x))",
    "dot mm bmm": "Use x @ y",
    "fill fill_ zero_": f"{_IMMUTABLE} backend.factory.full",
    "copy_": f"{_IMMUTABLE} backend.factory.from_tensor",
    "clamp_": f"{_IMMUTABLE} backend.ops.clip",
    "masked_fill_": f"{_IMMUTABLE} backend.ops.where",
    "unsqueeze_": f"{_IMMUTABLE} backend.ops.expand_dims",
}


class _Lacking:
    """An attribute that only says what to use. A `__getattr__` would slow down all the others."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(self._message)


def explain_what_it_lacks(tensor_type: type, ops: list[str]) -> None:
    """`ops` names the functions that another library would have as methods."""
    advice = {op: f"Use backend.ops.{op}" for op in ops}
    advice |= {f"{op}_": f"{_IMMUTABLE} backend.ops.{op}" for op in ops}
    advice |= {name: text for names, text in _INSTEAD.items() for name in names.split()}
    explain(tensor_type, "a tensor", advice)


def explain(kind: type, noun: str, advice: dict[str, str]) -> None:
    """Give each of these attributes that the class lacks an error with its advice."""
    for name, text in advice.items():
        if not hasattr(kind, name):
            setattr(kind, name, _Lacking(f"{noun} has no {name!r}. {text}"))


def refuse_assignment(tensor: Any, index: Any, value: Any) -> NoReturn:
    raise UnsupportedError(
        "a tensor cannot be assigned to. Make a new one: with ops.where for a mask, "
        "ops.scatter for indices, or ops.concat or ops.pad for slices"
    )
