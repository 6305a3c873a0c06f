"""Lists the kernels that calls can need, without compiling or running any."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.core.layout import Layout, PackedLayout
from treadle.cpu import kernels
from treadle.cpu.library import Variant
from treadle.cpu.plan import Plan
from treadle.cpu.vector.compiler import Kinds
from treadle.engine.planning import has_planner
from treadle.ops import Call, internal
from treadle.warming import Choices, Family, Types, explore


class _DryPlan(Plan):
    """Notes its kernels instead of fetching them, so it can never run."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.variants: list[Variant] = []

    def address_of(self, kernel: Callable[..., Any], kinds: Kinds) -> int:
        self.variants.append((kernel, kinds))
        return 0


def of_call(call: Call, threads: int) -> list[Variant]:
    if (packed := kernels.filters.packing(call)) is not None:
        return _with_packed(call, packed, threads)
    if not has_planner(call, kernels.LOWERINGS):
        return []
    return _DryPlan(threads).of(call, kernels.LOWERINGS).variants


def _with_packed(call: Call, packed: PackedLayout, threads: int) -> list[Variant]:
    packing = internal.pack.check(call.args["weight"], packed.arrangement, packed.nbytes)
    using = replace(call, args=call.args | {"weight": packed})
    return of_call(packing, threads) + of_call(using, threads)


def _needs(family: Family, choose: Choices) -> list[Variant]:
    # The machine that builds an image seldom has as many cores as those that run it.
    threads = choose.one_of(16, 1, 2, 3, 7, 64, 251)
    call = family.call(choose)
    if call is None:
        return []
    needed = of_call(call, threads)
    may_be_packed = call.op == "linear" and type(call.args["weight"]) is Layout
    if may_be_packed and (packed := kernels.filters.matrix_packing(call.args["weight"])):
        needed += _with_packed(call, packed, threads)
    return needed


def of_families(families: Iterable[Family], types: Types) -> Iterator[Variant]:
    """For every size, layout and number of threads. Each comes once, as soon as it is found."""
    seen: set[Variant] = set()
    for family in families:
        new = [each for each in explore(partial(_needs, family), types) if each not in seen]
        seen.update(new)
        yield from new
