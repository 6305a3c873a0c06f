# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Rotary embeddings."""

import math
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from treadle.core.sizes import ceil_div
from treadle.cuda.compiler import Constant
from treadle.cuda.kernels.access import load, store
from treadle.cuda.plan import Plan, varying
from treadle.engine.planning import Ref

_TURNS_PER_RADIAN = tl.constexpr(1 / math.tau)


class Rotation(NamedTuple):
    """A call of `rope` as a kernel sees it."""

    out: Any
    x: Any
    positions: Any
    frequencies: Any
    log_ratio: Any
    heads: Any
    pairs: Any
    interleaved: Any


@triton.jit
def rotate(rotation, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    out, x, heads, pairs = rotation.out, rotation.x, rotation.heads, rotation.pairs
    token, pair = tl.program_id(0), tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)[None, :]
    if rotation.frequencies is None:
        frequency = tl.exp2(pair.to(tl.float64) * rotation.log_ratio)
    else:
        frequency = load(rotation.frequencies, (pair,), pair < pairs).to(tl.float64)
    # Whole turns are dropped in float64, so the angle is accurate at any position.
    position = load(rotation.positions, (token,), True).to(tl.float64)
    turns = position * frequency * tl.full((), _TURNS_PER_RADIAN, tl.float64)
    half_turns = (2 * (turns - tl.floor(turns + 0.5))).to(tl.float32)
    cos, sin = libdevice.cospi(half_turns), libdevice.sinpi(half_turns)
    first, second = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + pairs)
    for start in range(0, heads, HEADS):
        head = start + tl.arange(0, HEADS)[:, None]
        live = (head < heads) & (pair < pairs)
        a, b = load(x, (token, head, first), live), load(x, (token, head, second), live)
        store(out, (token, head, first), a * cos - b * sin, live)
        store(out, (token, head, second), a * sin + b * cos, live)


def rotation(
    plan: Plan,
    out: Ref,
    x: Ref,
    positions: Ref,
    theta: float,
    interleaved: bool,
    frequencies: Ref | None,
    rotary_dim: int | None = None,
) -> Rotation:
    """The features that are not turned are copied now."""
    if rotary_dim is not None:
        plan.copy(out[..., rotary_dim:], x[..., rotary_dim:])
        out, x = out[..., :rotary_dim], x[..., :rotary_dim]
    _, heads, dim = x.shape
    log_ratio = np.float64(-2 * math.log2(theta) / dim)
    return Rotation(
        out, x, positions, frequencies, log_ratio, varying(heads), dim // 2, Constant(interleaved)
    )


def rope(plan: Plan, out: Ref, **arguments: Any) -> None:
    turn = rotation(plan, out, **arguments)
    grid = out.shape[0], ceil_div(turn.pairs, 32)
    plan.launch(rotate, grid, rotation=turn, HEADS=32, PAIRS=32)


PLANNERS: dict[str, Any] = {"rope": rope}
