"""`Resize`. The usual kinds are one op, and the rest are weighted gathers along each axis."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from treadle import InvalidArgumentError
from treadle.models.onnx.contract import Context, Either, Host, Tensor, operator
from treadle.models.onnx.ir import Array
from treadle.models.onnx.operators.arguments import axes_of, spread

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_TIE = 1e-6
"""A position this near to a half counts as one, as in ONNX Runtime."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    before: int
    after: int
    ratio: tuple[float, float]
    """The scale, as a fraction. Dividing last keeps a position exact where it is whole."""
    crop: tuple[float, float] = (0, 1)

    @property
    def scale(self) -> float:
        return self.ratio[0] / self.ratio[1]

    @property
    def is_unchanged(self) -> bool:
        return self.scale == 1 and self.crop == (0, 1)

    def sources(self, transformation: Transformation) -> Array:
        """Where each output lies among the inputs."""
        at, (numerator, denominator) = np.arange(self.after, dtype=np.float64), self.ratio
        centres = (at + 0.5) * denominator / numerator
        last, gaps = self.before - 1, self.after - 1
        match transformation:
            case "asymmetric":
                return at * denominator / numerator
            case "tf_half_pixel_for_nn":
                return centres
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.before - self.after * denominator / numerator) / 2
            case "align_corners":
                return at * last / max(gaps, 1)
            case "tf_crop_and_resize":
                start, end = self.crop
                offsets = (at if gaps else at + 0.5) * (end - start) * last
                return start * last + offsets / max(gaps, 1)
            case "pytorch_half_pixel" if not gaps:
                return at
        return centres - 0.5


def _plan(
    shape: tuple[int, ...], axes: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> dict[int, _Axis]:
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(axes),) or not (given[0] > 0).all():
        raise InvalidArgumentError(
            f"it needs either scales or sizes, a positive one for each of {len(axes)} axes, "
            f"but has {[each.tolist() for each in given]}"
        )
    before = [shape[axis] for axis in axes]
    if given[0] is scales:
        # The product is in float32, so that 10 * 0.7 is 7 although that scale is just under 0.7.
        after = [int(size) for size in np.array(before, np.float32) * given[0]]
        ratios = [(scale, 1) for scale in given[0].tolist()]
    else:
        after = given[0].tolist()
        ratios = list(zip(after, before, strict=True))
        if policy != "stretch":
            choose = min if policy == "not_larger" else max
            numerator, denominator = choose(ratios, key=lambda ratio: ratio[0] / ratio[1])
            after = [int(size * numerator / denominator + 0.5) for size in before]
            ratios = [(numerator, denominator)] * len(axes)
    return dict(zip(axes, map(_Axis, before, after, ratios), strict=True))


def _triangle(distance: Array) -> Array:
    return (1 - distance).clip(0)


def cubic_weights(distance: Either, a: float) -> tuple[Either, Either]:
    """Keys' kernel for a distance of up to 1, and for one from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, a * (((distance - 5) * distance + 8) * distance - 4)


def _cubic(distance: Array, a: float) -> Array:
    near, far = cubic_weights(distance, a)
    weights: Array = np.where(distance <= 1, near, far * (distance < 2))
    return weights


def _taps(
    sources: Array, kernel: Callable[[Array], Array], radius: int, stretch: float
) -> tuple[Array, Array]:
    """The positions around each source, and their weights, both as `[taps, outputs]`."""
    reach = ceil(radius * stretch)
    positions = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    return positions, kernel(abs(positions - sources) / stretch)


def _gathered(on: Context, x: Tensor, axis: int, positions: Array) -> Tensor:
    inside = positions.clip(0, x.shape[axis] - 1).astype(np.int64)
    return on.ops.take(x, on.tensor(inside), axis)


def _weighted(on: Context, x: Tensor, axis: int, positions: Array, weights: Array) -> Tensor:
    normalized = (weights / weights.sum(0)).astype(np.float32)
    normalized = normalized.reshape((*normalized.shape, *[1] * (x.ndim - axis - 1)))
    return on.ops.sum(_gathered(on, x, axis, positions) * on.tensor(normalized), axis)


def _as_one_op(
    on: Context, x: Tensor, plan: dict[int, _Axis], mode: str, transformation: str, rounding: str
) -> Tensor | None:
    """None unless `ops.resize` means the same."""
    if not (x.dtype.is_float and x.ndim in (3, 4)) or 0 in plan or 1 in plan:
        return None
    size = [plan[axis].after if axis in plan else x.shape[axis] for axis in range(2, x.ndim)]
    if mode == "linear" and transformation == "align_corners":
        return on.ops.resize(x, size, mode="linear", align_corners=True)
    if any(axis.scale != axis.after / axis.before for axis in plan.values()):
        return None
    is_centred = transformation == "half_pixel" or (
        transformation == "pytorch_half_pixel" and 1 not in size
    )
    if mode == "linear" and is_centred:
        return on.ops.resize(x, size, mode="linear")
    # At other scales its float32 positions could fall just short of a whole one.
    doubles = all(axis.scale in (2, 4, 8, 16) for axis in plan.values())
    if (mode, transformation, rounding) == ("nearest", "asymmetric", "floor") and doubles:
        return on.ops.resize(x, size)
    return None


@operator("Resize", since=11)
def resize(
    on: Context,
    x: Tensor,
    roi: Either | None = None,
    scales: Host | None = None,
    sizes: Host | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    axes: tuple[int, ...] = (),
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Either:
    transformation, chosen = coordinate_transformation_mode, axes_of(axes or range(x.ndim), x.ndim)
    plan = _plan(x.shape, chosen, scales, sizes, keep_aspect_ratio_policy)
    crops = transformation == "tf_crop_and_resize"
    if crops:
        for at, crop in zip(chosen, on.read(roi).reshape(2, -1).T.tolist(), strict=True):
            plan[at] = plan[at]._replace(crop=tuple(crop))
    plan = {at: axis for at, axis in plan.items() if not axis.is_unchanged}
    if not plan:
        return x
    if not antialias:
        result = _as_one_op(on, x, plan, mode, transformation, nearest_mode)
        if result is not None:
            return result

    kernel, radius = (_triangle, 1) if mode == "linear" else (partial(_cubic, a=cubic_coeff_a), 2)
    y = x if mode == "nearest" else on.cast(x, "float32")
    outside = []
    for at, axis in plan.items():
        # The memory limit cannot see the tables, so ask it for as much before they are made.
        on.factory.empty((2 * radius, axis.after), "int64")
        sources = axis.sources(transformation)
        if mode == "nearest":
            if scales is not None and scales.size:
                # A scale is only as exact as float32. In float64, 11 / 1.1 would fall short of 10.
                sources = sources.astype(np.float32).astype(np.float64)
            y = _gathered(on, y, at, _ROUNDINGS[nearest_mode](sources))
        else:
            stretch = min(max(1 / axis.scale, 1), 2 * axis.before) if antialias else 1
            positions, weights = _taps(sources, kernel, radius, stretch)
            if exclude_outside:
                weights *= (positions >= 0) & (positions < axis.before)
            with np.errstate(invalid="ignore"):  # No weight is left far outside a crop.
                y = _weighted(on, y, at, positions, weights)
        if crops:
            outside.append(spread((sources < 0) | (sources > axis.before - 1), at, x.ndim))
    for is_outside in outside:
        fill = on.cast(np.array(extrapolation_value), y.dtype)
        y = on.ops.where(on.tensor(is_outside), fill.item(), y)
    return on.cast(y if x.dtype is y.dtype or x.dtype.is_float else on.ops.round(y), x.dtype)
