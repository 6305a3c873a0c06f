"""Every elementwise op, and the ops that only copy or fill."""

from functools import partial
from inspect import Parameter
from typing import Any

from treadle.ops import PUBLIC, Call, internal
from treadle.ops.elementwise import RELATIONS
from treadle.ops.support import ELEMENTWISE_OPS
from treadle.warming.choices import SIZES, Choices
from treadle.warming.families import Check, family
from treadle_interfaces import DataType

_SETTINGS: dict[str, tuple[Any, ...]] = {
    "relation": tuple(RELATIONS),
    "approximate": ("none", "tanh"),
}
"""The values of each parameter that is not an operand."""


def _elementwise(parameters: tuple[Parameter, ...], choose: Choices, op: Check) -> Call:
    """All formulas share one planner, which `copy` tries at every size. A few serve here."""
    side, dtype = choose.one_of(64, 1, SIZES[-1]), choose.any_type()
    shape = side, side

    def argument(parameter: Parameter) -> Any:
        if parameter.name in _SETTINGS:
            return choose.one_of(*_SETTINGS[parameter.name])
        absent = [None] if parameter.default is None else []
        return choose.one_of(choose.tensor(choose.any_type(dtype), *shape), 2, 0.5, True, *absent)

    return op(*map(argument, parameters))


for _name in ELEMENTWISE_OPS:
    family(_name)(partial(_elementwise, tuple(PUBLIC[_name].signature.parameters.values())))


@family(internal.copy)
def copy(choose: Choices, op: Check) -> Call:
    """Inputs may arrive in any dtype, and results leave in any."""
    inside, outside = choose.any_type(), choose.one_of(*DataType)
    source, target = choose.one_of((inside, outside), (outside, inside), (outside, outside))
    return op(choose.tensor(source, choose.size(), choose.size()), target)


@family(internal.full)
def full(choose: Choices, op: Check) -> Call:
    return op((choose.size(), choose.size()), False, choose.one_of(*DataType))


@family("concat", "stack")
def join(choose: Choices, op: Check) -> Call:
    dtype, shape = choose.any_type(), (choose.size(), choose.size())
    return op((choose.tensor(dtype, *shape), choose.tensor(dtype, *shape)), choose.one_of(0, -1))
