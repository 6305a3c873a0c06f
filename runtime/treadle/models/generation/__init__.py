"""The generation engine. `LanguageModel` is an `Engine` whose steps one `Runner` computes."""

from treadle.models.generation.capacity import Capacity
from treadle.models.generation.defaults import read_defaults
from treadle.models.generation.engine import Engine, Prompt
from treadle.models.generation.options import GenerationOptions
from treadle.models.generation.pages import PAGE_SIZE
from treadle.models.generation.reply import Logprob, Piece, Reply, ReplyStream, ToolCall, Usage
from treadle.models.generation.runner import Runner
from treadle.models.generation.scheduler import EngineStatus, Share
from treadle.models.generation.step import Draws, Step, pack

__all__ = [
    "PAGE_SIZE",
    "Capacity",
    "Draws",
    "Engine",
    "EngineStatus",
    "GenerationOptions",
    "Logprob",
    "Piece",
    "Prompt",
    "Reply",
    "ReplyStream",
    "Runner",
    "Share",
    "Step",
    "ToolCall",
    "Usage",
    "pack",
    "read_defaults",
]
