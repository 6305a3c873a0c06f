"""A graph as text: its steps after fusion, one a line."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any

from treadle.graph.schedule import Place, Schedule, Source
from treadle.ops import PUBLIC, Call


def step_name(call: Call) -> str:
    """Its ops in order, such as "add + rms_norm + 3 linear"."""
    runs = ((name, len(list(repeats))) for name, repeats in groupby(call.op_names()))
    return " + ".join(name if length == 1 else f"{length} {name}" for name, length in runs)


def describe(schedule: Schedule) -> str:
    return "\n".join(_Printer().lines(schedule))


@dataclass(eq=False)
class _Shown:
    """A tensor, and the text that stands for it."""

    layout: Any
    text: str = ""


class _Printer:
    """Numbers the values as it meets them."""

    def __init__(self) -> None:
        self._numbers = count()
        self._values: dict[int, _Shown] = {}
        """What was last written at each start."""

    def lines(self, schedule: Schedule) -> list[str]:
        arguments = [self._define(self._written(place)) for place in schedule.arguments]
        lines = [f"graph({', '.join(arguments)}):"]
        for call, _, operands, _ in schedule.steps:
            first_output = len(call.inputs)
            inputs = [self._read(source) for source in operands[:first_output]]
            outputs = [self._written(x) for x in operands[first_output:][: len(call.outputs)]]
            lines.append("  " + "; ".join(self._statements(call, inputs, outputs)))
        results = ", ".join(self._read(source).text for source in schedule.results)
        return [*lines, f"  return {results}".rstrip()]

    def _written(self, place: Any) -> _Shown:
        self._values[place.start] = _Shown(place.layout)
        return self._values[place.start]

    def _read(self, source: Source) -> _Shown:
        layout = source.layout
        if not isinstance(source, Place):
            label = source.buffer.label
            return _Shown(layout, f"<{layout}>" if label is None else repr(label))
        value = self._values[source.start]
        is_whole = (layout.shape, layout.strides) == (value.layout.shape, value.layout.strides)
        if is_whole and not source.offset:
            return value
        text = f"{value.text} as {list(layout.shape)}"
        text += f" from {source.offset // layout.dtype.itemsize}" if source.offset else ""
        text += "" if layout.is_contiguous else f" by {list(layout.strides)}"
        return _Shown(layout, text)

    def _define(self, value: _Shown) -> str:
        value.text = f"%{next(self._numbers)}"
        return f"{value.text}: {value.layout}"

    def _statements(self, call: Call, inputs: list[_Shown], outputs: list[_Shown]) -> list[str]:
        """Within a fused call, a tensor that is read only once is written where it is read."""
        plain = list(_plain_calls(call, [*inputs, *outputs]))
        reads = Counter(value for _, read, _ in plain for value in read)
        statements = []
        for part, read, written in plain:
            text = _call_text(part, [value.text for value in read])
            if len(written) == 1 and written[0] not in outputs and reads[written[0]] == 1:
                written[0].text = text
            elif written:
                statements.append(f"{', '.join(map(self._define, written))} = {text}")
            else:
                statements.append(text)
        return statements


def _plain_calls(
    call: Call, operands: list[_Shown]
) -> Iterator[tuple[Call, list[_Shown], list[_Shown]]]:
    """The user's own calls within it, each with its inputs and its outputs."""
    if call.parts:
        for part, own in call.unfused(operands, _Shown):
            yield from _plain_calls(part, own)
    else:
        yield call, operands[: len(call.inputs)], operands[len(call.inputs) :]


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
