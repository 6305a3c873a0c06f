"""Everything that a backend's author imports. `treadle.Backend` wraps the finished engine."""

from typing import TYPE_CHECKING

from treadle.core.arrays import convert
from treadle.core.jobs import Job
from treadle.core.layout import AnyLayout, CacheLayout, Layout, PackedLayout, QuantLayout, packed
from treadle.core.lifetimes import releasing
from treadle.engine.base import BLOCK_ROWS, Engine, Launch, Operands, Program
from treadle.ops import PUBLIC, Call, formulas, fused
from treadle.ops.checks import out_of_range
from treadle.ops.extensions import EXTENSIONS
from treadle.ops.support import COMPOSED, ELEMENTWISE_OPS, VIEWS, supported_ops
from treadle.tensors import host
from treadle.tensors.memory import Block
from treadle.tensors.tensor import Cache, Quantized, Tensor

if TYPE_CHECKING:
    from treadle.core.options import Options

__all__ = [
    "BLOCK_ROWS",
    "COMPOSED",
    "ELEMENTWISE_OPS",
    "EXTENSIONS",
    "PUBLIC",
    "VIEWS",
    "AnyLayout",
    "Block",
    "Cache",
    "CacheLayout",
    "Call",
    "Engine",
    "Job",
    "Launch",
    "Layout",
    "Operands",
    "Options",
    "PackedLayout",
    "Program",
    "QuantLayout",
    "Quantized",
    "Tensor",
    "convert",
    "formulas",
    "fused",
    "host",
    "out_of_range",
    "packed",
    "releasing",
    "supported_ops",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """`Options` loads on first use, since pydantic-settings is slow to import."""
        if name == "Options":
            from treadle.core.options import Options

            return Options
        raise AttributeError(f"module 'treadle.engine' has no attribute {name!r}")
