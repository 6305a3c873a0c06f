"""What an op is: a rule from its arguments' layouts to its outputs' layouts."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar

from treadle.core.layout import AnyLayout, CacheLayout, Layout, QuantLayout, View
from treadle.ops.extensions import EXTENSIONS
from treadle.ops.formulas import Formula
from treadle_interfaces import DataType, InvalidArgumentError, TensorOps

T = TypeVar("T")

_LAYOUTS = (Layout, QuantLayout, CacheLayout)


class Part(NamedTuple):
    """One of the calls that make up a fused call."""

    call: "Call"
    inputs: tuple[int, ...]
    """Tensors are numbered from 0: first the fused call's inputs, then each part's outputs."""


@dataclass(eq=False, slots=True)
class Call:
    """A checked call, as an engine receives it."""

    outputs: tuple[Layout, ...] = ()
    """Contiguous, except that an elementwise op's may be transposed as its operands are."""
    args: dict[str, Any] = field(default_factory=dict)
    """Every argument by name: a layout for each tensor, and the rest in their plainest form.

    An argument that is an extension is left out while it has its default.
    """
    views: tuple[View, ...] = ()
    """For an op that computes nothing: its results, as views of the first argument."""
    returns_tuple: bool = False
    batch: int = 0
    """The size that a backend's `max_batch_size` limits."""
    sequence: int = 0
    """The length that a backend's `max_sequence_length` limits."""
    op: str = ""
    can_fault: bool = False
    """Whether its data, such as an index, can make it raise. A graph then never drops it."""
    mutates: tuple[int, ...] = ()
    """Which of `inputs` it may write to."""
    formula: Formula | None = None
    """What it computes, if it is elementwise."""
    promotes_to: DataType | None = None
    """The dtype that its numeric operands meet in. An engine sees them already converted."""
    parts: tuple[Part, ...] = ()
    """For a fused call: the calls that it stands for, in order."""
    results: tuple[int, ...] = ()
    """For a fused call: the numbers of the tensors that are its outputs."""
    extensions: tuple[str, ...] = ()
    """Those that it uses. See `treadle.ops.extensions`."""

    @property
    def inputs(self) -> list[AnyLayout]:
        found = []
        for value in self.args.values():
            items = value if isinstance(value, tuple) else (value,)
            found += [item for item in items if isinstance(item, _LAYOUTS)]
        return found

    def must_convert(self, operand: Any) -> bool:
        """Whether a tensor among its inputs is narrower than the dtype that they meet in."""
        return self.promotes_to is not None and operand.dtype not in (self.promotes_to, "bool")

    def bind(self, operands: Iterable[Any]) -> tuple[dict[str, Any], list[Any]]:
        """`args` with the operands in place of their layouts, and the operands that are left."""
        rest = iter(operands)
        return {name: _filled(value, rest) for name, value in self.args.items()}, list(rest)

    def unfused(
        self, operands: Sequence[T], temporary: Callable[[Layout], T]
    ) -> Iterator[tuple["Call", list[T]]]:
        """Each part of a fused call, with its inputs and outputs.

        `temporary` makes a place for a tensor that passes only between the parts.
        """
        count = len(operands) - len(self.outputs)
        tensors = list(operands[:count])
        outputs = dict(zip(self.results, operands[count:], strict=True))
        for part, inputs in self.parts:
            first = len(tensors)
            for number, layout in enumerate(part.outputs, first):
                tensors.append(outputs[number] if number in outputs else temporary(layout))
            yield part, [tensors[number] for number in inputs] + tensors[first:]

    def op_names(self) -> list[str]:
        """The user's own ops that it carries out."""
        return [name for part, _ in self.parts for name in part.op_names()] or [self.op]


def _filled(value: Any, operands: Iterator[Any]) -> Any:
    if isinstance(value, tuple):
        return tuple([_filled(item, operands) for item in value])
    return next(operands) if isinstance(value, _LAYOUTS) else value


def gives(
    *outputs: Layout,
    batch: int = 0,
    sequence: int = 0,
    can_fault: bool = False,
    mutates: tuple[int, ...] = (),
    formula: Formula | None = None,
    promotes_to: DataType | None = None,
    **settled: Any,
) -> Call:
    """A rule's answer. `settled` replaces arguments, such as a negative axis, by plainer ones."""
    return Call(
        outputs,
        settled,
        returns_tuple=len(outputs) > 1,
        batch=batch,
        sequence=sequence,
        can_fault=can_fault,
        mutates=mutates,
        formula=formula,
        promotes_to=promotes_to,
    )


class Composition(NamedTuple):
    build: Callable[..., Any]
    """Takes a `Composer`, and the op's checked arguments by name."""
    needs: frozenset[str]
    """The public ops that it calls."""


class Op:
    """Decorates a rule. The op takes its name and parameters from that, or from `like`."""

    def __init__(self, rule: Callable[..., Call], like: Callable[..., Any] | None = None) -> None:
        like = like or rule
        self.name, self._rule, self._defaults = like.__name__, rule, like.__defaults__ or ()
        self.signature = inspect.signature(like)
        self._extensions = {
            name: parameter.default
            for name, parameter in self.signature.parameters.items()
            if f"{self.name}.{name}" in EXTENSIONS
        }
        """The last parameters, with their defaults."""
        self.composition: Composition | None = None

    def composed(self, needs: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """Decorates the op's composition. `needs` names the ops that it calls, as "sum div"."""

        def register(build: Callable[..., T]) -> Callable[..., T]:
            self.composition = Composition(build, frozenset(needs.split()))
            return build

        return register

    def check(self, *args: Any) -> Call:
        """Takes the arguments in order. Those that are extensions may be left off."""
        if self._extensions and (missing := len(self.signature.parameters) - len(args)):
            args += tuple(self._extensions.values())[-missing:]
        try:
            call = self._rule(*args)
        except InvalidArgumentError as error:
            raise type(error)(f"{self.name}: {str(error).removeprefix(': ')}") from None
        call.op = call.op or self.name
        given = zip(self.signature.parameters, args, strict=True)
        call.args = {name: call.args.get(name, value) for name, value in given}
        for name, default in self._extensions.items():
            if call.args[name] == default:
                del call.args[name]
            else:
                call.extensions += (f"{self.name}.{name}",)
        return call

    def function(self, apply: Callable[["Op", tuple[Any, ...]], Any]) -> Callable[..., Any]:
        """The op as users call it."""
        scope = {"_apply": apply, "_op": self, "_refuse": self._refuse_arguments}
        call: Callable[..., Any] = eval(self._caller, scope)
        call.__defaults__ = self._defaults
        call.__name__ = call.__qualname__ = self.name
        call.__module__ = __name__
        call.__doc__, call.__signature__ = self._documented  # type: ignore[attr-defined]
        return call

    @cached_property
    def _caller(self) -> CodeType:
        """A function with the op's own parameters, so that Python matches the keywords.

        `Signature.bind` would cost more than a small op does.
        """
        names = ", ".join(self.signature.parameters)
        body = f"_refuse(unknown) if extra or unknown else _apply(_op, ({names},))"
        return compile(f"lambda {names}, *extra, **unknown: {body}", f"<{self.name}>", "eval")

    def _refuse_arguments(self, unknown: dict[str, Any]) -> NoReturn:
        problem = "too many positional arguments"
        if unknown:
            problem = f"got an unexpected keyword argument {min(unknown)!r}"
        raise TypeError(f"{self.name}: {problem}. It takes {', '.join(self.signature.parameters)}")

    @cached_property
    def _documented(self) -> tuple[str | None, inspect.Signature]:
        """The docstring and the typed signature that `TensorOps` gives it."""
        declared = getattr(TensorOps, self.name)
        return declared.__doc__, inspect.signature(MethodType(declared, self))


class ViewOp(Op):
    """An op whose rule always gives views, so that it never reaches an engine."""
