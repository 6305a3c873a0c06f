"""Test GPU serving code on a laptop: a mock backend, mock tensors, and helpers.

Names load on first use, because pytest imports this package for its plugin in every project.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle_testkit.backend import MockBackend, MockDevice, StandIn
    from treadle_testkit.calls import CallLog, CallRecord
    from treadle_testkit.checkpoints import write_checkpoint
    from treadle_testkit.gpus import GPUS
    from treadle_testkit.helpers import assert_close, no_leaks, random_quantized
    from treadle_testkit.replies import script_reply
    from treadle_testkit.script import Gate, Script
    from treadle_testkit.tensor import MockTensor, MockTensorFactory

__all__ = [
    "GPUS",
    "CallLog",
    "CallRecord",
    "Gate",
    "MockBackend",
    "MockDevice",
    "MockTensor",
    "MockTensorFactory",
    "Script",
    "StandIn",
    "assert_close",
    "no_leaks",
    "random_quantized",
    "script_reply",
    "write_checkpoint",
]

_PARTS = "calls", "gpus", "helpers", "script", "tensor", "backend", "checkpoints", "replies"

if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for one of type Any.

    def __getattr__(name):
        if name in __all__:
            for part in _PARTS:
                module = import_module(f"{__name__}.{part}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
