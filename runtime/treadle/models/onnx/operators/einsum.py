"""`Einsum`, as one batched product for each operand after the first."""

import re
from math import prod
from typing import NamedTuple

from treadle import ShapeError
from treadle.models.onnx.contract import Context, Either, Tensor, operator
from treadle.models.onnx.ir import Node
from treadle.models.onnx.operators.products import matmul

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[str]
    """One for each axis. Those that `...` stands for are numbered from the right."""

    def sizes(self, labels: list[str]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, on: Context, labels: list[str]) -> Tensor:
        return on.ops.permute(self.tensor, [self.labels.index(label) for label in labels])

    def summed(self, on: Context, needed: set[str]) -> "_Term":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        kept = [label for label in self.labels if label in needed]
        return _Term(on.ops.sum(self.tensor, axes), kept) if axes else self


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    unnamed = rank - len(before) - len(after)
    if unnamed < 0 or (unnamed and not dots):
        raise ShapeError(f"{term!r} does not fit {rank} axes")
    return [*before, *map(str, range(-unnamed, 0)), *after]


def _without_repeats(on: Context, x: Tensor, labels: list[str]) -> _Term:
    """A label that comes twice takes a diagonal."""
    unique = list(dict.fromkeys(labels))
    if unique == labels:
        return _Term(x, labels)
    sizes = dict(zip(labels, x.shape, strict=True))
    if tuple(sizes[label] for label in labels) != x.shape:
        raise ShapeError(f"{x.shape} has no diagonal for {''.join(labels)!r}")
    shapes = {label: [sizes[label] if y == label else 1 for y in unique] for label in unique}
    index = [on.factory.arange(sizes[label]).reshape(shapes[label]) for label in labels]
    return _Term(x[tuple(index)], unique)


def _product(on: Context, a: _Term, b: _Term, needed: set[str]) -> _Term:
    # An axis of size 1 broadcasts against the other's, which is the same as not having it.
    shared = [label for label in a.labels if label in b.labels]
    pairs = list(zip(shared, a.sizes(shared), b.sizes(shared), strict=True))
    a = a.summed(on, set(a.labels) - {label for label, own, other in pairs if own == 1 != other})
    b = b.summed(on, set(b.labels) - {label for label, other, own in pairs if own == 1 != other})
    a, b = a.summed(on, needed | set(b.labels)), b.summed(on, needed | set(a.labels))

    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if a.sizes(batch + inner) != b.sizes(batch + inner):
        raise ShapeError(f"{a.tensor.shape} and {b.tensor.shape} differ along a shared axis")
    left, right = (
        term.ordered(on, batch + outer + inner).reshape(
            [prod(term.sizes(group)) for group in (batch, outer, inner)]
        )
        for term, outer in ((a, rows), (b, columns))
    )
    result = matmul(on, left, right.mT)
    return _Term(result.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


def _is_malformed(node: Node) -> str | None:
    equation = node.attributes.get("equation", "").replace(" ", "")
    return None if _EQUATION.fullmatch(equation) else f"with equation={equation!r}"


@operator("Einsum", check=_is_malformed)
def einsum(on: Context, *inputs: Tensor, equation: str) -> Either:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    wide = "float32" if inputs[0].dtype.is_float else "int64"
    terms = [
        _without_repeats(on, on.cast(x, wide), _labels(term, x.ndim))
        for x, term in zip(inputs, given.split(","), strict=True)
    ]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    unnamed = {label for term in terms for label in term.labels if not label.isalpha()}
    named = len(wanted.replace("...", ""))
    output = _labels(wanted, named + len(unnamed) if "..." in wanted else named)

    result, *rest = terms
    while rest:
        term, *rest = rest
        needed = {*output, *(label for later in rest for label in later.labels)}
        result = _product(on, result, term, needed)
    return on.cast(result.summed(on, set(output)).ordered(on, output), inputs[0].dtype)
