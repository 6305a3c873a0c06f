"""What a backend can do, what a job needs, and how a backend is doing. All are frozen."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    model_validator,
)

from treadle_interfaces.ops import TensorOps
from treadle_interfaces.values import (
    DataType,
    Device,
    DeviceLike,
    DTypeLike,
    QuantLike,
    QuantType,
)

Feature: TypeAlias = Literal[
    "fp16",
    "bf16",
    "int8",
    "flash_attention",
    "paged_attention",
    "graphs",
    "custom_kernels",
    "tensor_parallelism",
    "pipeline_parallelism",
]
FEATURES: tuple[Feature, ...] = get_args(Feature)

IMPLIED_FLAGS: tuple[tuple[str, str, frozenset[Any]], ...] = (
    ("supports_fp16", "supported_dtypes", frozenset({DataType.FLOAT16})),
    ("supports_bf16", "supported_dtypes", frozenset({DataType.BFLOAT16})),
    ("supports_int8", "supported_dtypes", frozenset({DataType.INT8})),
    ("supports_paged_attention", "supported_ops", frozenset({"write_kv", "paged_attention"})),
)
"""Each flag, the set that says the same thing, and the members that it stands for."""

_OPS = sorted(name for name in dir(TensorOps) if not name.startswith("_"))


def _check_op(name: str) -> str:
    """A misspelt op would otherwise pass for one that every backend lacks."""
    if name in _OPS:
        return name
    nearest = get_close_matches(name.lower(), _OPS, n=1)
    cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(_OPS)}"
    raise ValueError(f"there is no op {name!r}. {cure}")


_AS_TEXT = PlainSerializer(str, return_type=str, when_used="json")
_DataType = Annotated[DataType, BeforeValidator(DataType.parse)]
_Device = Annotated[Device, PlainValidator(Device, json_schema_input_type=str), _AS_TEXT]
_QuantType = Annotated[
    QuantType, PlainValidator(QuantType.parse, json_schema_input_type=str), _AS_TEXT
]
_Feature = Annotated[Feature, BeforeValidator(lambda name: str(name).removeprefix("supports_"))]
_Op = Annotated[str, AfterValidator(_check_op)]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """As pydantic's, except that `update` is checked and converted as the constructor would."""
        unchecked = super().model_copy(update=update, deep=deep)
        fields = {name: vars(unchecked)[name] for name in unchecked.model_fields_set}
        return self.model_validate(fields)


class BackendRequirements(_Model):
    """What a job needs. Every field is optional; `memory` takes bytes or text such as "4GiB"."""

    device: _Device | None = None
    accelerated: bool | None = None
    dtypes: frozenset[_DataType] = frozenset()
    quant_types: frozenset[_QuantType] = frozenset()
    ops: frozenset[_Op] = frozenset()
    features: frozenset[_Feature] = frozenset()
    batch_size: PositiveInt | None = None
    sequence_length: PositiveInt | None = None
    memory: ByteSize | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            device: DeviceLike | None = None,
            accelerated: bool | None = None,
            dtypes: Iterable[DTypeLike] = (),
            quant_types: Iterable[QuantLike] = (),
            ops: Iterable[str] = (),
            features: Iterable[str] = (),
            batch_size: int | None = None,
            sequence_length: int | None = None,
            memory: int | str | None = None,
        ) -> None: ...


class BackendCapabilities(_Model):
    """What a backend can do. Each `max_` is enforced, and None means that there is no limit.

    A flag in `IMPLIED_FLAGS` turns false unless its dtype or its ops are listed.
    """

    supported_dtypes: frozenset[_DataType]
    supported_devices: tuple[_Device, ...]
    supported_quant_types: frozenset[_QuantType] = frozenset()
    supported_ops: frozenset[str]
    max_tensor_dims: PositiveInt | None = None
    max_batch_size: PositiveInt | None = None
    max_sequence_length: PositiveInt | None = None
    memory_alignment: PositiveInt = 64
    total_memory: int
    """The bytes that the backend may use: the device's memory, or its limit if that is lower."""
    architecture: str
    extra: dict[str, Any] = {}
    supports_fp16: bool = True
    supports_bf16: bool = True
    supports_int8: bool = True
    supports_flash_attention: bool = False
    supports_paged_attention: bool = True
    supports_graphs: bool = False
    supports_custom_kernels: bool = False
    supports_tensor_parallelism: bool = False
    supports_pipeline_parallelism: bool = False

    @model_validator(mode="after")
    def _imply_flags(self) -> Self:
        for flag, name, members in IMPLIED_FLAGS:
            object.__setattr__(self, flag, getattr(self, flag) and members <= getattr(self, name))
        return self

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """The flags in `IMPLIED_FLAGS` follow the new dtypes and ops, whether added or removed."""
        # A flag that is false for want of its members starts over from its default.
        reset = {
            flag: True
            for flag, name, members in IMPLIED_FLAGS
            if not members <= getattr(self, name)
        }
        return super().model_copy(update={**reset, **(update or {})}, deep=deep)

    def unmet(self, requirements: BackendRequirements) -> list[str]:
        """Every way in which this backend falls short. An empty list means that it fits."""
        need, shortfalls = requirements, []
        devices = ", ".join(map(str, self.supported_devices)) or "no device"
        if need.device is not None and need.device not in self.supported_devices:
            shortfalls.append(f"needs device {need.device}, has {devices}")
        accelerated = any(device.kind != "cpu" for device in self.supported_devices)
        if need.accelerated not in (None, accelerated):
            wanted = "an accelerator" if need.accelerated else "the CPU"
            shortfalls.append(f"needs {wanted}, has {devices}")
        features = {name for name in FEATURES if getattr(self, f"supports_{name}")}
        for kind, missing in (
            ("dtype", need.dtypes - self.supported_dtypes),
            ("quantized type", need.quant_types - self.supported_quant_types),
            ("op", need.ops - self.supported_ops),
            ("feature", need.features - features),
        ):
            shortfalls += [f"lacks {kind} {name}" for name in sorted(map(str, missing))]
        for what, amount, most in (
            ("a batch size of {}", need.batch_size, self.max_batch_size),
            ("a sequence length of {}", need.sequence_length, self.max_sequence_length),
            ("{} bytes of memory", need.memory, self.total_memory),
        ):
            if amount is not None and most is not None and amount > most:
                shortfalls.append(f"needs {what.format(amount)}, allows {most}")
        return shortfalls


class BackendStatus(_Model):
    """A backend at one moment. `memory_usage` is in bytes."""

    is_initialized: bool
    is_ready: bool
    active_devices: tuple[_Device, ...]
    memory_usage: dict[_Device, int]
    operations_completed: int
    last_error: str | None
    jobs_queued: int
    jobs_running: int
    backend_specific: dict[str, Any]


class MemoryInfo(_Model):
    """A backend's memory, in bytes."""

    total: int
    """The device's memory, or the container's share of it."""
    free: int
    """What can still be allocated: the room under the limit, if the device has that much."""
    used: int
    peak: int
    cached: int
    """Freed buffers that the pool keeps for reuse. They give way to any allocation."""
    limit: int
    pressure: float
    """`used / limit`."""


class ProbeResult(_Model):
    """Whether a backend can run here, with its capabilities if so and the reason if not."""

    name: str
    available: bool
    reason: str | None = None
    capabilities: BackendCapabilities | None = None
