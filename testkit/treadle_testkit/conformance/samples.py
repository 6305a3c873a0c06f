"""Random arguments for each op. Sizes are small, odd, and either side of a vector's width."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from treadle_interfaces import DataType
from treadle_testkit.conformance.references import Array, Pages

T = TypeVar("T")
Arguments: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]

_SMALL = 1, 2, 3, 5
_LONG = 1, 2, 7, 8, 15, 16, 17, 33, 64, 67, 130


class Draw:
    """One case's source of randomness. Each public method from `unary` on gives arguments.

    Case 1 of every op is empty and case 2 has the fewest axes that the op allows, so that even a
    short run has them. Weights and indices take their dtypes in turn from `mixed`.
    """

    def __init__(self, seed: Sequence[int], case: int, dtype: DataType, mixed: Sequence[DataType]):
        self.random, self.dtype = np.random.default_rng([*seed, case]), dtype
        self._empty, self._flat = case == 1, case == 2
        # One weight type and one index type for each case keep the number of kernels small.
        floats = [each for each in mixed if each.is_float]
        integers = [each for each in mixed if each.is_integer]
        self.weight_type = floats[case % len(floats)] if floats else dtype
        self.index_type = integers[case % len(integers)] if integers else DataType.INT32

    def pick(self, *options: T) -> T:
        return options[self.random.integers(len(options))]

    def count(self) -> int:
        return 0 if self._empty else self.pick(*_SMALL)

    def shape(self, least: int = 0, filled: bool = False) -> Shape:
        """When `filled`, the last axis is never empty."""
        if self._flat:
            return (self.pick(*_LONG),) * least
        if self._empty:
            return self.pick((0, 3), (2, 0, 3), *(() if filled else ((3, 0), (0,))))
        return (*(self.pick(*_SMALL) for _ in range(self.pick(0, 1, 1, 2))), self.pick(*_LONG))

    def array(self, shape: Shape, spread: float = 1, dtype: DataType | None = None) -> Array:
        """Now and then it repeats along an axis, with a stride of zero."""
        dtype, core = dtype or self.dtype, list(shape)
        if len(shape) > 1 and self.random.random() < 0.15:
            core[self.random.integers(len(shape) - 1)] = 1
        values: Any = self.random.normal(0, spread, core)
        if dtype is DataType.BOOL:
            values = values > -0.3
        elif dtype.is_integer:
            bounds = np.iinfo(dtype.numpy)
            low, high = max(bounds.min, -(2**54)), min(bounds.max, 2**54)
            values = self.random.integers(low, high, core, endpoint=True)
        return np.broadcast_to(np.asarray(values).astype(dtype.numpy), shape)

    def weight(self, *shape: int, spread: float = 1) -> Array:
        return self.array(shape, spread, self.weight_type)

    def indices(self, values: Any) -> Array:
        values = np.asarray(values, np.int64)
        fits = (values.astype(self.index_type.numpy) == values).all()
        return np.asarray(values, self.index_type.numpy if fits else np.int32)

    def part_of(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        start = self.pick(0, 0, int(self.random.integers(len(shape) + 1)))
        return tuple(self.pick(size, size, size, 1) for size in shape[start:])

    def axis(self, ndim: int) -> int:
        return int(self.random.integers(-ndim, ndim))

    def unary(self) -> Arguments:
        return {"x": self.array(self.shape(), 2)}

    def gelu(self) -> Arguments:
        return self.unary() | {"approximate": self.pick("none", "tanh")}

    def binary(self) -> Arguments:
        shape = self.shape()
        scalar = 1.5 if self.dtype.is_float else True if self.dtype is DataType.BOOL else 3
        whole, part = self.array(shape), self.array(self.part_of(shape))
        a, b = self.pick((whole, part), (part, whole), (whole, scalar), (scalar, whole))
        return {"a": a, "b": b}

    def compare(self) -> Arguments:
        args = self.binary()
        if isinstance(a := args["a"], np.ndarray) and a.size and self.pick(False, True):
            args["b"] = np.asarray(a.flat[0])  # So that some are equal.
        return args | {"relation": self.pick("==", "!=", "<", "<=", ">", ">=")}

    def silu_mul(self) -> Arguments:
        shape = self.shape()
        return {"gate": self.array(shape, 2), "up": self.array(self.part_of(shape))}

    def where(self) -> Arguments:
        pair = self.binary()
        shape = self.part_of(np.broadcast_shapes(*map(np.shape, pair.values())))
        return {"condition": self.array(shape, dtype=DataType.BOOL), **pair}

    def matmul(self) -> Arguments:
        m, k, n = self.pick(*_LONG[:7]), self.pick(*_LONG), self.pick(*_LONG[:9])
        if self._empty:
            m, k, n = self.pick((0, k, n), (m, 0, n), (m, k, 0))
        batch: Shape = self.pick((), (), (2,), (2, 3))
        transposed = self.pick(False, True)
        a = self.pick((k,), *[(*self.part_of(batch), m, k)] * 4)
        b = self.pick((k,), *[(*self.part_of(batch), *((n, k) if transposed else (k, n)))] * 4)
        a, b = ((k,), (k,)) if self._flat else (a, b)
        return {"a": self.array(a), "b": self.array(b, 0.25), "transpose_b": transposed}

    def linear(self) -> Arguments:
        shape, outputs = self.shape(1), self.pick(*_LONG)
        weight, bias = self.weight(outputs, shape[-1], spread=0.25), self.weight(outputs)
        return {"x": self.array(shape), "weight": weight, "bias": self.pick(bias, None)}

    def embedding(self) -> Arguments:
        table = self.weight(self.pick(*_LONG), self.pick(*_LONG))
        shape = () if self._flat else self.pick((self.count(),), (2, self.count()))
        ids = self.indices(self.random.integers(len(table), size=shape))
        return {"table": table, "ids": ids, "dtype": self.dtype}

    def softmax(self) -> Arguments:
        x = self.array(self.shape(1), 4)
        return {"x": x, "axis": self.pick(-1, self.axis(x.ndim))}

    def rms_norm(self) -> Arguments:
        shape = self.shape(1)
        eps = self.pick(1e-5, 0.25)
        return {"x": self.array(shape, 3), "weight": self.weight(shape[-1]), "eps": eps}

    def layer_norm(self) -> Arguments:
        args = self.rms_norm()
        return args | {"bias": self.pick(self.weight(len(args["weight"])), None)}

    def add_rms_norm(self) -> Arguments:
        args = self.rms_norm()
        return args | {"residual": self.array(args["x"].shape)}

    def reduction(self, filled: bool = False) -> Arguments:
        x = self.array(self.shape(filled=filled), 0.5)
        axis = self.pick(None, self.axis(x.ndim), self.axis(x.ndim)) if x.ndim else None
        axis = -1 if filled and not x.size else axis
        return {"x": x, "axis": axis, "keepdims": self.pick(False, True)}

    def max(self) -> Arguments:
        return self.reduction(filled=True)

    def _contest(self) -> Array:
        """Values with many ties."""
        x = self.array(self.shape(1, filled=True), 2)
        return np.floor(x) if self.dtype.is_float and self.pick(False, True) else x

    def argmax(self) -> Arguments:
        x = self._contest()
        return {"x": x, "axis": self.axis(x.ndim) if x.size else -1}

    def top_k(self) -> Arguments:
        x = self._contest()
        return {"x": x, "k": min(x.shape[-1], self.pick(0, 1, 2, 5, 5, 40, 130))}

    def concat(self) -> Arguments:
        shape = self.shape(1)
        axis = self.axis(len(shape))
        before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
        sizes = [self.pick(0, *_SMALL) for _ in range(self.pick(0, 1, 2))]
        sizes.insert(self.pick(0, len(sizes)), self.count())
        return {"tensors": [self.array((*before, size, *after)) for size in sizes], "axis": axis}

    def stack(self) -> Arguments:
        shape = self.shape()
        tensors = [self.array(shape) for _ in range(self.pick(1, 2, 3))]
        return {"tensors": tensors, "axis": self.axis(len(shape) + 1)}

    def split(self) -> Arguments:
        x = self.array(self.shape(1))
        axis = self.axis(x.ndim)
        cuts = np.sort(self.random.integers(x.shape[axis] + 1, size=self.pick(0, 1, 2)))
        return {"x": x, "sizes": np.diff([0, *cuts, x.shape[axis]]).tolist(), "axis": axis}

    def transpose(self) -> Arguments:
        x = self.array(self.shape(1))
        return {"x": x, "axis0": self.axis(x.ndim), "axis1": self.axis(x.ndim)}

    def permute(self) -> Arguments:
        x = self.array(self.shape())
        return {"x": x, "axes": self.random.permutation(x.ndim).tolist()}

    def rope(self) -> Arguments:
        tokens, dim = self.count(), self.pick(2, 6, 16, 34, 64)
        positions = self.random.integers(self.pick(100, 1 << 20), size=tokens)
        return {
            "x": self.array((tokens, self.pick(1, 3), dim)),
            "positions": self.indices(positions),
            "theta": self.pick(10000.0, 500000.0),
            "interleaved": self.pick(False, True),
            "frequencies": self.pick(None, None, self.weight(dim // 2)),
        }

    def _heads(self) -> tuple[int, int, int]:
        heads, kv_heads = self.pick((1, 1), (2, 2), (3, 1), (4, 2))
        return heads, kv_heads, self.pick(3, 8, 16, 20, 64)

    def attention(self) -> Arguments:
        (heads, kv_heads, dim), batch = self._heads(), self.pick(1, 1, 2)
        queries, keys = self.pick(1, 2, 5, 17), self.pick(*_LONG)
        if self._empty:
            queries, keys = self.pick((0, keys), (queries, 0))
        mask = self.array(self.part_of((batch, heads, queries, keys)), dtype=DataType.BOOL)
        return {
            "q": self.array((batch, heads, queries, dim)),
            "k": self.array((batch, kv_heads, keys, dim)),
            "v": self.array((batch, kv_heads, keys, dim)),
            "mask": self.pick(mask, None),
            "causal": self.pick(False, True),
            "scale": self.pick(None, 0.1),
            "bias": self.pick(None, self.weight(*self.part_of((batch, heads, queries, keys)))),
        }

    def _paging(self, kv_heads: int, dim: int) -> Arguments:
        rows, width, page_size = self.pick(1, 2), self.pick(1, 2, 3), self.pick(1, 3, 4, 16)
        pages, tokens = rows * width + 1, min(self.count(), width * page_size)
        sequences = self.random.integers(rows, size=tokens)
        sequences[self.random.random(tokens) < 0.15] = -1
        return {
            "cache": Pages(*(self.weight(pages, page_size, kv_heads, dim) for _ in "kv")),
            "block_table": self.indices(self.random.permutation(pages)[1:].reshape(rows, width)),
            "sequences": self.indices(sequences),
            "positions": self.indices(self.random.permutation(width * page_size)[:tokens]),
        }

    def write_kv(self) -> Arguments:
        _, kv_heads, dim = self._heads()
        args = self._paging(kv_heads, dim)
        shape = len(args["positions"]), kv_heads, dim
        # Eighths, which every float type holds exactly, so that the cache's type loses nothing.
        k, v = (self.random.integers(-24, 25, shape) / 8 for _ in "kv")
        return args | {"k": k.astype(self.dtype.numpy), "v": v.astype(self.dtype.numpy)}

    def paged_attention(self) -> Arguments:
        heads, kv_heads, dim = self._heads()
        args = self._paging(kv_heads, dim)
        q = self.array((len(args["positions"]), heads, dim))
        args |= {"q": q, "scale": self.pick(None, 0.1)}
        return args | {"distance_bias": self.pick(None, self.weight(heads, self.pick(1, 3, 40)))}

    def sample(self) -> Arguments:
        rows, vocabulary = self.count(), self.pick(*_LONG, 1031)

        def setting(*options: Any) -> Any:
            each = self.random.choice(options, rows)
            per_row = self.indices(each) if each.dtype.kind == "i" else each.astype(np.float32)
            return self.pick(self.pick(*options), per_row)

        args = {
            "logits": self.array((rows, vocabulary), 2),
            "seeds": setting(0, 7, 99, 123),
            "positions": setting(0, 1, 2, 100),
            "temperature": setting(0.0, 0.5, 1.0, 1.0, 2.0),
            "top_k": setting(0, 0, 1, 3, 40),
            "top_p": setting(1.0, 1.0, 0.93, 0.37),
        }
        history = self.indices(self.random.integers(-1, vocabulary, (rows, self.pick(1, 9))))
        penalized = {"repetition_penalty": setting(1.0, 2.0, 4.0), "history": history}
        return args | self.pick(penalized, {})
