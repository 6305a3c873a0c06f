"""Getting each contender ready: Treadle, PyTorch and ONNX Runtime."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from itertools import count
from typing import Any

import anyio
import numpy as np
from anyio.from_thread import BlockingPortal, start_blocking_portal

import treadle
from treadle.models import Reply

_salts = map(str, count())


@contextmanager
def cpu_backend(threads: int) -> Iterator[treadle.ComputeBackend]:
    backend = treadle.registry.create("cpu", threads=threads)
    anyio.run(backend.initialize)
    try:
        yield backend
    finally:
        anyio.run(backend.shutdown)


class Served:
    """A model on an event loop of its own, called as a user would but from a plain function."""

    def __init__(self, loop: BlockingPortal, model: Any) -> None:
        self.loop, self.model = loop, model

    def call(self, method: str, *args: Any, **keywords: Any) -> Any:
        return self.loop.call(partial(getattr(self.model, method), *args, **keywords))

    def generate(self, prompt: Any, tokens: int, cached: bool = False, **options: Any) -> Reply:
        """Exactly `tokens` tokens. Unless asked, no page is reused and nothing is guessed."""
        salt = "" if cached else next(_salts)
        defaults = {"ignore_eos": True, "speculate": False, "cache_salt": salt}
        reply: Reply = self.call("generate", prompt, max_tokens=tokens, **defaults | options)
        return reply


@contextmanager
def served(model: AbstractAsyncContextManager[Any]) -> Iterator[Served]:
    with start_blocking_portal() as loop, loop.wrap_async_context_manager(model) as entered:
        yield Served(loop, entered)


def pytorch(threads: int) -> Any:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return torch


def onnx_session(model: str | bytes, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reports its use unless this is set first.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin while it runs, as by default, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_node(
    op: str,
    x: Mapping[str, Any],
    weights: Sequence[Sequence[Any]],
    threads: int,
    **attributes: Any,
) -> Callable[[], Any]:
    """A session that applies one op to `x` and each set of weights, and gives the last result."""
    from onnx import helper, numpy_helper

    nodes, constants, outputs = [], [], []
    for copy, arrays in enumerate(weights):
        names = [f"w{copy}_{at}" for at in range(len(arrays))]
        constants += map(numpy_helper.from_array, arrays, names)
        nodes.append(helper.make_node(op, [*x, *names], [f"y{copy}"], **attributes))
        outputs.append(helper.make_empty_tensor_value_info(f"y{copy}"))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(of.dtype), of.shape)
        for name, of in x.items()
    ]
    model = helper.make_model(
        helper.make_graph(nodes, op, inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    session = onnx_session(model.SerializeToString(), threads)
    return lambda: session.run(None, dict(x))[-1]


def as_array(result: Any) -> Any:
    """Any contender's result, for checking."""
    if hasattr(result, "to_numpy"):
        return result.to_numpy()
    return result.double().numpy() if hasattr(result, "double") else np.asarray(result)
