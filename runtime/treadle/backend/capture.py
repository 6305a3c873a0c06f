"""Record a function's ops once, and replay them."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np

from treadle.backend.dispatch import Dispatcher
from treadle.backend.replay import Replay, Workspace
from treadle.core.jobs import current
from treadle.core.layout import dense
from treadle.core.trees import map_leaves
from treadle.graph import Dataflow, Recorder, Schedule, clean_up, describe, fuse, schedule
from treadle.graph.form import Node, redirected
from treadle.ops import internal
from treadle.tensors.memory import Buffer
from treadle.tensors.tensor import Operand, Tensor
from treadle.weights.store import Store
from treadle_interfaces import DTypeError, GraphError, ShapeError, UnsupportedError

T = TypeVar("T")


@dataclass(frozen=True)
class _Result:
    """Stands for a tensor in what the function returned."""

    index: int


class Recording(Generic[T]):
    """One capture of a function, ready to run."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        store: Store,
        workspace: Workspace,
        fn: Callable[..., T],
        examples: Sequence[Tensor],
    ) -> None:
        if not dispatcher.capabilities.supports_graphs:
            name = dispatcher.engine.name
            raise UnsupportedError(f"capture: the {name} backend does not support graphs")
        self._store, stored = store, store.snapshot()
        self._changes_seen = store.changes
        """The store's count of changes when this was last found up to date."""
        with _collections_paused(), store.noting_lookups() as self._lookups:
            self.replay = Replay(dispatcher, self._plan(dispatcher, fn, examples), workspace)
        # The function may also have closed over weights, and so looked nothing up.
        read = _buffers_read(self.replay.schedule)
        for name, weight in *stored.items(), *store.snapshot().items():
            if weight.buffer in read:
                self._lookups.note(name, weight)

    def _plan(
        self, dispatcher: Dispatcher, fn: Callable[..., T], examples: Sequence[Tensor]
    ) -> Schedule:
        job, recorder = current.job, Recorder(dispatcher)
        arguments = [recorder.placeholder(dense(x.shape, x.dtype)) for x in examples]
        try:
            job.recorder = recorder
            results: list[Tensor] = []
            self._returned = _without_tensors(fn(*arguments), results)
            for result in results:
                dispatcher.admit("capture", result)
            for tensor in *examples, *results:  # So that a replay's copies compile nothing.
                dispatcher.prepare(internal.copy, (tensor, tensor.dtype), [])
            graph = _renewing_constants(recorder.graph(arguments, results), dispatcher, recorder)
        finally:
            job.recorder = None
            recorder.finish()
        graph = fuse(clean_up(graph, partial(_run_now, dispatcher)), dispatcher.engine)
        return schedule(graph, dispatcher.prepare_fused)

    def replaced_weight(self) -> str | None:
        """The name of a weight that it used, and that the store now has another for."""
        changes = self._store.changes
        if changes == self._changes_seen:
            return None
        name = self._lookups.replaced(self._store.snapshot())
        if name is None:
            self._changes_seen = changes
        return name

    def is_outdated(self) -> bool:
        """Whether a weight that it used, or looked for, has been replaced, removed or added."""
        changes = self._store.changes
        if changes != self._changes_seen and self._lookups.still_hold(self._store.snapshot()):
            self._changes_seen = changes
        return changes != self._changes_seen

    def __call__(self, arguments: Sequence[Tensor]) -> T:
        results = self.replay(arguments, current.job)
        returned: T = map_leaves(lambda result: results[result.index], self._returned, _Result)
        return returned

    def __str__(self) -> str:
        return describe(self.replay.schedule)


@contextmanager
def _collections_paused() -> Iterator[None]:
    """A capture's many objects all die with it. Collections meanwhile would count them as old,
    and so bring on full collections, which stall an event loop."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _without_tensors(returned: Any, results: list[Tensor]) -> Any:
    """Moves the tensors to `results`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            results.append(leaf)
            return _Result(len(results) - 1)
        if leaf is None or isinstance(leaf, int | float | str | np.number | np.bool_):
            return leaf
        for container in dict, list, tuple:
            if isinstance(leaf, container):  # A subclass, such as `OrderedDict`.
                return _without_tensors(container(leaf), results)
        raise GraphError(
            "capture: the function may return tensors, numbers, text and None, in tuples, lists "
            f"and dicts, but not {type(leaf).__name__}"
        )

    return map_leaves(visit, returned)


def _renewing_constants(graph: Dataflow, dispatcher: Dispatcher, recorder: Recorder) -> Dataflow:
    """Where a user's kernel may write to a constant, each replay gives it a fresh copy."""
    copies: list[Node] = []
    fresh: dict[Buffer, Tensor] = {}
    for buffer in graph.constants & graph.mutable:
        constant = recorder.constants[buffer]
        copying = dispatcher.prepare(internal.copy, (constant, constant.dtype), [])
        fresh[buffer] = recorder.placeholder(copying.call.outputs[0])
        copies.append(Node(copying.call, copying.program, [constant], [fresh[buffer]]))
    if not fresh:
        return graph
    nodes = [replace(node, inputs=redirected(node.inputs, fresh)) for node in graph.nodes]
    mutable = graph.mutable | {copy.buffer for copy in fresh.values()}
    return replace(
        graph, nodes=copies + nodes, results=redirected(graph.results, fresh), mutable=mutable
    )


def _run_now(dispatcher: Dispatcher, node: Node) -> list[Tensor]:
    assert node.program is not None
    layouts = node.program.writes(node.call)
    made = [dispatcher.new_tensor(node.call.op, layout) for layout in layouts]
    with dispatcher.watching():
        node.program.run([*node.inputs, *made], current.job)
    return made[: len(node.outputs)]


def _buffers_read(schedule: Schedule) -> set[Buffer]:
    sources = [*schedule.results, *(x for step in schedule.steps for x in step.operands)]
    return {source.buffer for source in sources if isinstance(source, Operand)}


class Graph(Generic[T]):
    """A captured function. Any thread may replay it; replays take turns."""

    def __init__(
        self, dispatcher: Dispatcher, store: Store, fn: Callable[..., T], args: Sequence[Any]
    ) -> None:
        self._dispatcher = dispatcher
        self._check_tensors("capture", args)
        self._recording: Recording[T] | None
        self._recording = Recording(dispatcher, store, Workspace(dispatcher), fn, args)

    def _check_tensors(self, what: str, args: Sequence[Any]) -> None:
        for at, arg in enumerate(args):
            if not isinstance(arg, Tensor):
                kind = arg.layout if isinstance(arg, Operand) else type(arg).__name__
                raise DTypeError(
                    f"{what}: argument {at} is {kind}, but a graph's arguments are plain tensors. "
                    "Let the function close over anything else, or use backend.compile"
                )
            self._dispatcher.admit(what, arg)

    def __call__(self, *args: Any) -> T:
        job, recording = current.job, self._recording
        job.checkpoint()
        self._dispatcher.require_ready("graph")
        if recording is None:
            raise GraphError("graph: it has been closed")
        if job.recorder is not None:
            raise GraphError("graph: cannot replay during a capture. Call the function instead")
        self._check_tensors("graph", args)
        _check_layouts(args, recording.replay.schedule)
        if (name := recording.replaced_weight()) is not None:
            raise GraphError(
                f"graph: the weight {name!r} has been replaced since the capture. "
                "Capture again, or use backend.compile, which does so by itself"
            )
        return recording(args)

    def __str__(self) -> str:
        return "<a closed graph>" if self._recording is None else str(self._recording)

    def close(self) -> None:
        self._recording = None  # A running replay has its own reference.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_layouts(args: Sequence[Tensor], schedule: Schedule) -> None:
    if len(args) != len(schedule.arguments):
        raise ShapeError(f"graph: takes {len(schedule.arguments)} arguments, got {len(args)}")
    for at, (arg, (_, _, expected)) in enumerate(zip(args, schedule.arguments, strict=True)):
        if arg.shape != expected.shape or arg.dtype is not expected.dtype:
            error = ShapeError if arg.shape != expected.shape else DTypeError
            raise error(f"graph: argument {at} is {arg.layout}, but {expected} was captured")
