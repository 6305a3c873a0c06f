"""Value types. Their constructors take every spelling that the API accepts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from treadle_interfaces.errors import DeviceError, DTypeError, InvalidArgumentError


class DataType(StrEnum):
    """An element type. `DataType("Float32")` and `DataType(np.float32)` both give `FLOAT32`.

    It equals its name and its NumPy type, but hashes as its name alone.
    """

    itemsize: int
    is_float: bool
    is_integer: bool

    FLOAT32 = "float32", 4
    FLOAT16 = "float16", 2
    BFLOAT16 = "bfloat16", 2
    INT64 = "int64", 8
    INT32 = "int32", 4
    UINT32 = "uint32", 4
    INT8 = "int8", 1
    UINT8 = "uint8", 1
    BOOL = "bool", 1

    def __new__(cls, name: str, itemsize: int = 0) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.itemsize = name, itemsize
        member.is_float, member.is_integer = "float" in name, "int" in name
        return member

    @classmethod
    def parse(cls, value: "DTypeLike") -> "DataType":
        """The member for a name in any letter case, or for a NumPy dtype."""
        if isinstance(value, cls):
            return value
        name = np.dtype(value).name if isinstance(value, np.dtype | type) else value
        if isinstance(name, str) and name.upper() in cls.__members__:
            return cls[name.upper()]
        raise DTypeError(f"{name!r} is not a Treadle data type. Use one of: {', '.join(cls)}")

    @classmethod
    def _missing_(cls, value: Any) -> "DataType":
        return cls.parse(value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, type):
            try:
                other = np.dtype(other).name
            except TypeError:  # An abstract type, such as `np.floating`.
                return False
        return str.__eq__(self, other)

    __ne__ = object.__ne__  # The opposite of `__eq__`, which `str.__ne__` would not consult.
    __hash__ = str.__hash__

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype with the same bits."""
        if self is DataType.BFLOAT16:
            import ml_dtypes  # Slow to import, and most programs never need it.

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self._value_)


class QuantType(IntEnum):
    """A format for quantized weights. All but `INT8` have GGML's name and id.

    It equals its id and its name in any letter case, but hashes as its id alone.
    """

    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    IQ1_M = 29
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q1_0_G128 = 41
    Q2_0 = 42
    INT8 = 1000
    """One scale for each row, of any length. GGUF files cannot hold it."""

    @classmethod
    def parse(cls, value: "QuantLike") -> "QuantType":
        """The member for a name in any letter case, or for a GGML id."""
        return cls(value)  # type: ignore[arg-type]

    @classmethod
    def _missing_(cls, value: object) -> "QuantType":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        names = ", ".join(member.name for member in cls)
        raise InvalidArgumentError(f"{value!r} is not a quantized type. Use one of: {names}")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return QuantType.__members__.get(other.upper()) is self
        return int.__eq__(self, other)

    __ne__ = object.__ne__
    __hash__ = int.__hash__

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


class Device:
    """`cpu` or `cuda:N`. A bare `cuda` is `cuda:0`. A device equals its own string."""

    __slots__ = ("_name",)

    def __init__(self, name: "DeviceLike") -> None:
        match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(name).lower())
        if match is None:
            raise DeviceError(f'{name!r} is not a device. Use "cpu" or "cuda:N"')
        self._name = "cpu" if match[0] == "cpu" else f"cuda:{int(match[1] or 0)}"

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cpu" if self._name == "cpu" else "cuda"

    @property
    def index(self) -> int:
        return int(self._name.partition(":")[2] or 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device | str) and self._name == str(other)

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"


@dataclass(frozen=True)
class LaunchConfig:
    """The grid on which a user's own CUDA kernel runs."""

    grid_dim: tuple[int, int, int]
    block_dim: tuple[int, int, int]
    shared_memory: int = 0

    def __post_init__(self) -> None:
        for dims in self.grid_dim, self.block_dim:
            if len(dims) != 3 or min(dims) < 1:
                raise InvalidArgumentError(f"LaunchConfig: expected three positive sizes: {dims}")
        if self.shared_memory < 0:
            raise InvalidArgumentError(f"LaunchConfig: shared_memory is {self.shared_memory}")

    @classmethod
    def for_n_elements(cls, n: int, block_size: int = 256) -> Self:
        """A one-dimensional grid with at least one thread per element."""
        if n < 0 or block_size < 1:
            raise InvalidArgumentError(f"LaunchConfig: {n} elements in blocks of {block_size}")
        blocks = (n + block_size - 1) // block_size
        return cls((max(1, blocks), 1, 1), (block_size, 1, 1))


@dataclass(frozen=True)
class LoadProgress:
    """How far `weights.load` has come. `name` is the tensor just stored; sizes are file bytes."""

    name: str
    done: int
    total: int


DTypeLike: TypeAlias = DataType | str | np.dtype[Any] | type
DeviceLike: TypeAlias = Device | str
QuantLike: TypeAlias = QuantType | str | int
ShapeLike: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
"""One axis, several, or None for all."""
Scalar: TypeAlias = bool | int | float


@dataclass(frozen=True)
class Recipe:
    """How `weights.load` makes one weight from a file's tensors, as they stream in.

    The steps run in this order: scale, offset, transpose, take rows, stack, convert.
    """

    tensor: str | tuple[str, ...]
    """A name in the file. Several are stacked along a new first axis."""
    rows: range | None = None
    """Only these rows of each matrix, or these values of a vector."""
    transpose: bool = False
    """Swap the last two axes."""
    scale: str | tuple[str, ...] | None = None
    """For each tensor, the tensor of its scales: one, one for each row, or one for each block.

    Rows and blocks are those of the file, before any transposing.
    """
    scale_block: tuple[int, int] | None = None
    """The rows and columns that share a scale. Without it, blocks must divide the matrix evenly."""
    offset: float = 0.0
    """Added to each value, in float32."""
    dtype: DTypeLike | None = None
    """Floats are stored as this. By default, float32 if scaled or offset, else as in the file."""
    quantize: QuantLike | None = None
    """As `load`'s own. A weight that no format can hold is stored as `dtype`."""
