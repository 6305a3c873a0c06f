"""The namespace means what the Array API standard says, as array-api-strict implements it."""

import zlib
from functools import partial

import array_api_strict as strict
import einops.array_api
import numpy as np
import pytest

import treadle
from treadle.ops import PUBLIC
from treadle.ops.elementwise import Elementwise
from treadle_testkit import assert_close

CASES = 8
DTYPES = "float32", "int64", "int32", "uint32", "int8", "uint8", "bool"
ELEMENTWISE = [
    name for name, op in PUBLIC.items() if isinstance(op, Elementwise) and hasattr(strict, name)
]
LEFT_OUT = {
    *("float64", "complex64", "complex128", "int16", "uint16", "uint64", "imag", "fft", "linalg"),
    *("nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
    *("searchsorted", "cumulative_prod", "isin", "broadcast_shapes"),
}
WIDER = {"float64": "float32", "int16": "int32", "uint64": "int64"}
"""The dtype that stands in for each one that Treadle lacks."""


@pytest.fixture
def xp(mock_backend):
    return mock_backend.factory.ones(()).__array_namespace__()


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def values(random, shape, dtype):
    if dtype == "float32":
        return np.asarray(random.normal(0, 2, shape), dtype)
    return np.asarray(random.integers(-6 if dtype.startswith("int") else 0, 7, shape)).astype(dtype)


def assert_agree(xp, function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(strict, *map(strict.asarray, arrays))
    result = function(xp, *map(xp.asarray, arrays))
    if not isinstance(expected, list | tuple):
        result, expected = [result], [expected]
    for ours, theirs in zip(result, map(np.from_dlpack, expected), strict=True):
        assert ours.shape == theirs.shape
        assert ours.dtype == WIDER.get(theirs.dtype.name, theirs.dtype.name)
        assert_close(ours, theirs)


def test_it_has_every_name_of_the_standard_but_those_left_out(xp):
    names = {name for name in strict.__all__ if "strict" not in name.lower()}
    missing = {name for name in names - {"Device", "__version__"} if not hasattr(xp, name)}
    assert missing == LEFT_OUT


@pytest.mark.parametrize("name", sorted(set(ELEMENTWISE) - {"where", "clip"}))
def test_elementwise_functions_agree_on_every_dtype_that_the_standard_takes(xp, name):
    random, count, agreed = generator(name), len(PUBLIC[name].signature.parameters), 0

    def function(xp, *operands):
        return getattr(xp, name)(*operands)

    mixed = [("int8", "int32"), ("uint8", "uint32"), ("uint32", "int8")] * (count - 1)
    for dtypes in [(dtype,) * count for dtype in DTYPES] + mixed:
        arrays = [values(random, shape, x) for shape, x in zip([(3, 5), 5], dtypes, strict=False)]
        if "shift" in name or (name == "pow" and dtypes[0] != "float32"):
            arrays[1] = abs(arrays[1])  # The standard leaves negative ones open.
        try:
            with np.errstate(all="ignore"):
                function(strict, *map(strict.asarray, arrays))
        except TypeError:
            continue
        assert_agree(xp, function, *arrays)
        agreed += 1
    assert agreed


def some_axes(random, ndim):
    several = tuple(random.permutation(ndim)[: random.integers(1, ndim + 1)].tolist())
    return [None, int(random.integers(-ndim, ndim)), several][random.integers(3)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("mean", "var", "std")),
        *((name, x) for name in ("sum", "prod", "max", "min") for x in ("float32", "int8")),
        *((name, x) for name in ("any", "all", "count_nonzero") for x in ("bool", "int32")),
        *((name, "int32") for name in ("argmax", "argmin")),
    ],
)
def test_reductions_agree(xp, name, dtype):
    def function(xp, x, **options):
        return getattr(xp, name)(x, **options)

    random = generator(name + dtype)
    for case in range(CASES):
        x = values(random, random.integers(1, 4, random.integers(1, 4)), dtype)
        axis = some_axes(random, x.ndim)
        axis = axis[0] if "arg" in name and isinstance(axis, tuple) else axis
        assert_agree(xp, partial(function, axis=axis, keepdims=case % 2 == 0), x)


# Each takes a namespace, floats with three axes, and an axis of those.
PROGRAMS = {
    "arange": lambda xp, x, k: [xp.arange(k, 9, 2), xp.arange(0.5, x.size)],
    "linspace": lambda xp, x, k: xp.linspace(k, 5, x.size, endpoint=k > 0),
    "eye": lambda xp, x, k: [xp.eye(*x.shape[:2], k=k), xp.eye(3, dtype=xp.bool)],
    "full": lambda xp, x, k: [xp.full(x.shape, value) for value in (True, k, 0.5)],
    "like": lambda xp, x, k: [xp.zeros_like(x), xp.ones_like(x, dtype=xp.int8), xp.full_like(x, k)],
    "astype": lambda xp, x, k: [xp.astype(x, xp.int32), xp.astype(x, xp.bool, copy=False)],
    "meshgrid": lambda xp, x, k: xp.meshgrid(
        x[:, 0, 0], x[0, :, 0], x[0, 0, :], indexing="ij" if k else "xy"
    ),
    "triangles": lambda xp, x, k: [xp.tril(x, k=k), xp.triu(x, k=k)],
    "broadcast": lambda xp, x, k: [
        *xp.broadcast_arrays(x[:, :1, :], x[0, ...]),
        xp.broadcast_to(x, (2, *x.shape)),
    ],
    "join": lambda xp, x, k: [
        xp.concat([x, x], axis=k),
        xp.concat([x, x.mT], axis=None),
        xp.stack([x, x], axis=k),
    ],
    "unstack": lambda xp, x, k: xp.unstack(x, axis=k),
    "unit axes": lambda xp, x, k: [xp.expand_dims(x, axis=k), xp.squeeze(x[:1, ...], axis=0)],
    "turn": lambda xp, x, k: [
        xp.moveaxis(x, k, 1),
        xp.moveaxis(x, (0, 1), (-1, 0)),
        xp.permute_dims(x, (2, 0, 1)),
    ],
    "transpose": lambda xp, x, k: [xp.matrix_transpose(x), x.mT, x[0, ...].T],
    "reshape": lambda xp, x, k: xp.reshape(x.mT, (-1, x.shape[k]), copy=k > 0 or None),
    "flip": lambda xp, x, k: [xp.flip(x), xp.flip(x, axis=k)],
    "roll": lambda xp, x, k: [
        xp.roll(x, k),
        xp.roll(x, 5, axis=k),
        xp.roll(x, (k, 1), axis=(0, 2)),
    ],
    "repeat": lambda xp, x, k: [xp.repeat(x, 2), xp.repeat(x, 3, axis=k), xp.tile(x, (2, 1))],
    "sort": lambda xp, x, k: [xp.sort(x, axis=k), xp.argsort(xp.round(x), axis=k, descending=True)],
    "take": lambda xp, x, k: [
        xp.take(x, xp.asarray([0, -1]), axis=k),
        xp.take_along_axis(x, xp.argsort(x, axis=k), axis=k),
    ],
    "scan": lambda xp, x, k: [
        xp.cumulative_sum(x, axis=k, include_initial=True),
        xp.diff(x, axis=k, n=2, prepend=x, append=x),
    ],
    "sum's dtype": lambda xp, x, k: xp.sum(xp.astype(x * 9, xp.int32), axis=k, dtype=xp.int8),
    "correction": lambda xp, x, k: xp.std(xp.concat([x, -x]), axis=0, correction=1),
    "choose": lambda xp, x, k: [
        xp.where((x > 0) & ~(x > 1), x, 0.5),
        xp.clip(x, -1, 1),
        xp.clip(x, max=0.0),
    ],
    "products": lambda xp, x, k: [
        x @ x.mT,
        xp.vecdot(x, x, axis=-1 - k % 3),
        xp.tensordot(x, x, axes=([k], [k])),
        xp.tensordot(x, x, axes=3),
    ],
    "float operators": lambda xp, x, k: [
        x**2,
        x**k,
        2**x,
        x // 0.75,
        5 // x,
        x % -2,
        5 % x,
        +x,
        -x,
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_other_functions_agree(xp, name):
    random = generator(name)
    for _ in range(CASES):
        x = values(random, random.integers(1, 5, 3), "float32")
        assert_agree(xp, partial(PROGRAMS[name], k=int(random.integers(-3, 3))), x)


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integer_operators_agree(xp, dtype):
    def operators(xp, a, b):
        plain = [a // b, a % b, a**b, a & b, a | b, a ^ b, a << b, a >> b, ~a, -a, a**2]
        return [*plain, 9 // b, 9 % b, 2**b, 5 & a, 5 | a, 5 ^ a, 1 << b, 99 >> b]

    random = generator(dtype)
    assert_agree(xp, operators, values(random, 40, dtype), abs(values(random, 40, dtype)))


def test_dtypes_are_described_as_the_standard_does(xp):
    kinds = "bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"
    for name in DTYPES:
        ours, theirs = getattr(xp, name), getattr(strict, name)
        assert [xp.isdtype(ours, k) for k in kinds] == [strict.isdtype(theirs, k) for k in kinds]
        for other in DTYPES:
            can_cast = strict.can_cast(theirs, getattr(strict, other))
            assert xp.can_cast(ours, getattr(xp, other)) == can_cast
    for field in "bits", "eps", "max", "min", "smallest_normal":
        assert getattr(xp.finfo(xp.float32), field) == getattr(strict.finfo(strict.float32), field)
    assert xp.iinfo(xp.int8)[:3] == (8, 127, -128)
    assert xp.result_type(xp.float16, xp.ones(1, dtype=xp.bfloat16), 2) is xp.float32
    assert list(xp.__array_namespace_info__().dtypes(kind="unsigned integer")) == [
        "uint32",
        "uint8",
    ]


def test_it_is_bound_to_the_tensors_backend_even_in_a_graph(xp, mock_backend, host_backend):
    def centred(x):
        own = x.__array_namespace__()
        assert own is xp
        return own.asarray(x) - own.mean(x) + own.arange(2, dtype=own.float32, device=x.device)

    assert mock_backend.compile(centred)(xp.asarray([1.0, 3.0])).tolist() == [-1, 2]
    assert xp.asarray(host_backend.factory.ones(2)).device == "cuda:0"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda xp, x: x.to_cpu().__array_namespace__(), "to_device"),
        (lambda xp, x: x.__array_namespace__(api_version="1999.12"), "2024.12"),
        (lambda xp, x: xp.asarray([1], copy=False), "needs a copy"),
        (lambda xp, x: xp.reshape(x.T, (6,), copy=False), "need a copy"),
        (lambda xp, x: xp.tensordot(x, x, axes=-1), "negative"),
        (lambda xp, x: xp.linspace(0, 1, 2.5), "a count"),
        (lambda xp, x: xp.zeros(1, dtype="float64"), "float64"),
        (lambda xp, x: xp.asarray(x, device="cpu"), "cuda:0"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(xp, misuse, message):
    with pytest.raises(treadle.TreadleError, match=message):
        misuse(xp, xp.ones((2, 3)))


def test_clip_keeps_the_dtype_whatever_the_bounds(xp):
    clipped = xp.clip(xp.asarray([100, -128], dtype=xp.int8), xp.asarray([0]))
    assert (clipped.dtype, clipped.tolist()) == (xp.int8, [100, 0])


def test_einops_works(xp):
    def patterns(x):
        rearrange, reduce = einops.array_api.rearrange, einops.array_api.reduce
        packed, shapes = einops.array_api.pack([x, x[..., 0]], "b *")
        return [
            rearrange(x, "b t (h d) -> b h t d", h=2),
            rearrange([x, x], "n b t c -> (b n) c t"),
            *(reduce(x, "b (t 2) c -> t", how) for how in ("mean", "max", "min", "sum", "prod")),
            einops.array_api.repeat(x, "b t c -> b (t r) c 3", r=2),
            packed,
            *einops.array_api.unpack(packed, shapes, "b *"),
        ]

    x = values(generator("einops"), (2, 4, 6), "float32")
    for ours, numpys in zip(patterns(xp.asarray(x)), patterns(x), strict=True):
        assert ours.shape == numpys.shape
        assert_close(ours, numpys)
