"""What an op is: a rule from its arguments' layouts to its outputs' layouts."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from treadle.core.layout import AnyLayout, CacheLayout, Layout, QuantLayout, View
from treadle_interfaces import InvalidArgumentError

_LAYOUTS = (Layout, QuantLayout, CacheLayout)


@dataclass
class Call:
    """A checked call, as an engine receives it."""

    outputs: tuple[Layout, ...] = ()
    """Contiguous, except that an elementwise op's may be transposed as its operands are."""
    args: dict[str, Any] = field(default_factory=dict)
    """Every argument by name: a layout for each tensor, and the rest in their plainest form."""
    views: tuple[View, ...] = ()
    """For an op that computes nothing: its results, as views of the first argument."""
    returns_tuple: bool = False
    batch: int = 0
    sequence: int = 0
    op: str = ""

    @property
    def inputs(self) -> list[AnyLayout]:
        found = []
        for value in self.args.values():
            items = value if isinstance(value, tuple) else (value,)
            found += [item for item in items if isinstance(item, _LAYOUTS)]
        return found

    def bind(self, operands: Iterable[Any]) -> tuple[dict[str, Any], list[Any]]:
        """`args` with the operands in place of their layouts, and the operands that are left."""
        rest = iter(operands)

        def fill(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(fill, value))
            return next(rest) if isinstance(value, _LAYOUTS) else value

        return {name: fill(value) for name, value in self.args.items()}, list(rest)


def gives(*outputs: Layout, batch: int = 0, sequence: int = 0, **settled: Any) -> Call:
    """A rule's answer. `settled` replaces arguments, such as a negative axis, by plainer ones."""
    return Call(outputs, settled, returns_tuple=len(outputs) > 1, batch=batch, sequence=sequence)


class Op:
    """Decorates a rule, whose name and parameters become the op's."""

    def __init__(self, rule: Callable[..., Call], name: str | None = None) -> None:
        self.name, self._rule = name or rule.__name__, rule
        self.signature = inspect.signature(rule)

    def check(self, *args: Any) -> Call:
        try:
            call = self._rule(*args)
        except InvalidArgumentError as error:
            raise type(error)(f"{self.name}: {str(error).removeprefix(': ')}") from None
        call.op = self.name
        given = zip(self.signature.parameters, args, strict=True)
        call.args = {name: call.args.get(name, value) for name, value in given}
        return call

    def function(self, apply: Callable[["Op", tuple[Any, ...]], Any]) -> Callable[..., Any]:
        """The op as users call it. `Signature.bind` would cost more than a small op does."""
        names = tuple(self.signature.parameters)
        defaults = self._rule.__defaults__ or ()
        total, required = len(names), len(names) - len(defaults)
        default_of = dict(zip(names[required:], defaults, strict=True))

        @cache
        def rest_of(given: int, *keywords: str) -> dict[str, Any]:
            """For one way of calling: the parameters after the positional ones, in order."""
            try:
                self.signature.bind(*range(given), **dict.fromkeys(keywords))
            except TypeError as error:
                raise TypeError(f"{self.name}: {error}. It takes {', '.join(names)}") from None
            return {name: default_of.get(name) for name in names[given:]}

        def call(*args: Any, **keywords: Any) -> Any:
            given = len(args)
            if not keywords and required <= given <= total:
                return apply(self, args + defaults[given - required :])
            return apply(self, (*args, *(rest_of(given, *keywords) | keywords).values()))

        call.__name__ = call.__qualname__ = self.name
        call.__signature__ = self.signature  # type: ignore[attr-defined]
        return call
