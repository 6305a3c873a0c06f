"""A graph as text: its steps after fusion, one a line."""

from collections import Counter
from itertools import count, groupby
from typing import Any

from treadle.core.layout import Layout
from treadle.graph.schedule import Place, Schedule, Source
from treadle.ops import PUBLIC, Call


def step_name(call: Call) -> str:
    """Its ops in order, such as "add + rms_norm + 3 linear"."""
    runs = ((name, len(list(repeats))) for name, repeats in groupby(call.op_names()))
    return " + ".join(name if length == 1 else f"{length} {name}" for name, length in runs)


def describe(schedule: Schedule) -> str:
    return "\n".join(_Printer().lines(schedule))


class _Printer:
    def __init__(self) -> None:
        self._numbers = count()
        self._values: dict[int, tuple[str, Layout]] = {}
        """What was last written at each start: its name and its layout."""

    def lines(self, schedule: Schedule) -> list[str]:
        arguments = [self._define(place) for place in schedule.arguments]
        lines = [f"graph({', '.join(arguments)}):"]
        for call, _, operands, _ in schedule.steps:
            inputs = [self._use(source) for source in operands[: len(call.inputs)]]
            written: Any = operands[len(inputs) : len(inputs) + len(call.outputs)]
            outputs = [self._define(place) for place in written]
            lines.append("  " + "; ".join(self._statements(call, inputs, outputs)))
        results = ", ".join(self._use(source) for source in schedule.results)
        return [*lines, f"  return {results}".rstrip()]

    def _new_name(self, layout: Layout) -> str:
        return f"%{next(self._numbers)}: {layout}"

    def _define(self, place: Place) -> str:
        name = self._new_name(place.layout)
        self._values[place.start] = _bare(name), place.layout
        return name

    def _use(self, source: Source) -> str:
        if not isinstance(source, Place):
            label = source.buffer.label
            return f"<{source.layout}>" if label is None else repr(label)
        name, layout = self._values[source.start]
        is_whole = (source.layout.shape, source.layout.strides) == (layout.shape, layout.strides)
        return name if is_whole and not source.offset else f"{name} as {list(source.layout.shape)}"

    def _statements(self, call: Call, inputs: list[str], outputs: list[str]) -> list[str]:
        """Within a fused call, a tensor that is read only once is written where it is read."""
        plain = list(self._plain_calls(call, inputs, outputs))
        reads = Counter(name for _, names, _ in plain for name in names)
        inlined: dict[str, str] = {}
        statements = []
        for part, names, targets in plain:
            text = _call_text(part, [inlined.get(name, name) for name in names])
            if len(targets) == 1 and targets[0] not in outputs and reads[_bare(targets[0])] == 1:
                inlined[_bare(targets[0])] = text
            else:
                statements.append(f"{', '.join(targets)} = {text}" if targets else text)
        return statements

    def _plain_calls(
        self, call: Call, inputs: list[str], outputs: list[str]
    ) -> list[tuple[Call, list[str], list[str]]]:
        if not call.parts:
            return [(call, inputs, outputs)]
        found = []
        for part, names in call.unfused([*inputs, *outputs], self._new_name):
            count = len(part.inputs)
            found += self._plain_calls(part, list(map(_bare, names[:count])), names[count:])
        return found


def _bare(name: str) -> str:
    """A value's name, without the layout that its definition shows."""
    return name.partition(":")[0] if name.startswith("%") else name


def _call_text(call: Call, inputs: list[str]) -> str:
    """Optional arguments are named, and left out where they have their defaults."""
    parameters = PUBLIC[call.op].signature.parameters if call.op in PUBLIC else {}
    shown = []
    for name, value in call.bind(inputs)[0].items():
        text = f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)
        parameter = parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            shown.append(text)
        elif value != parameter.default:
            shown.append(f"{name}={text}")
    return f"{call.op}({', '.join(shown)})"
