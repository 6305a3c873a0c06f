"""Name a checkpoint, and it runs right or is refused."""

from typing import TYPE_CHECKING

from treadle.core.extras import require_extra

require_extra("models", __name__)

from treadle.models import families, layers
from treadle.models.checkpoint import Checkpoint, read_checkpoint, tensor_shapes
from treadle.models.decoder import Batch, Block, Decoder, Sizes
from treadle.models.decoder_layers import (
    QKV,
    Attention,
    GatedMLP,
    MixtureOfExperts,
    ParallelBlock,
    Projections,
    SequentialBlock,
    embedding_and_head,
    split_linear,
)
from treadle.models.decoder_settings import Biases, DecoderSettings, RotarySettings
from treadle.models.encoding.encoder import Encoder
from treadle.models.encoding.network import EncoderNetwork, EncoderSettings
from treadle.models.encoding.packing import Packed, Tokens
from treadle.models.errors import ModelError
from treadle.models.family import Family, register
from treadle.models.generation import (
    EngineStatus,
    GenerationOptions,
    Logprob,
    Piece,
    Prompt,
    Reply,
    ReplyStream,
    ToolCall,
    Usage,
)
from treadle.models.language_model import LanguageModel
from treadle.models.requirements import requirements
from treadle.models.rope import Rotary
from treadle.models.settings import LayerCount, Settings
from treadle.models.source import Source, locate
from treadle.models.tensors import Module, Parameter, Tensors
from treadle.models.text import Tokenizer

if TYPE_CHECKING:
    from treadle.models.onnx import OnnxModel as OnnxModel

__all__ = [
    "QKV",
    "Attention",
    "Batch",
    "Biases",
    "Block",
    "Checkpoint",
    "Decoder",
    "DecoderSettings",
    "Encoder",
    "EncoderNetwork",
    "EncoderSettings",
    "EngineStatus",
    "Family",
    "GatedMLP",
    "GenerationOptions",
    "LanguageModel",
    "LayerCount",
    "Logprob",
    "MixtureOfExperts",
    "ModelError",
    "Module",
    "Packed",
    "ParallelBlock",
    "Parameter",
    "Piece",
    "Projections",
    "Prompt",
    "Reply",
    "ReplyStream",
    "Rotary",
    "RotarySettings",
    "SequentialBlock",
    "Settings",
    "Sizes",
    "Source",
    "Tensors",
    "Tokenizer",
    "Tokens",
    "ToolCall",
    "Usage",
    "embedding_and_head",
    "families",
    "layers",
    "locate",
    "read_checkpoint",
    "register",
    "requirements",
    "split_linear",
    "tensor_shapes",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """`OnnxModel` loads on first use, and is not in `__all__`, since it needs its own extra."""
        if name == "OnnxModel":
            from treadle.models.onnx import OnnxModel

            return OnnxModel
        raise AttributeError(f"module 'treadle.models' has no attribute {name!r}")
