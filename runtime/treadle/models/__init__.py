"""Name a checkpoint, and it runs right or is refused."""

from treadle.models import families, layers
from treadle.models.checkpoint import Checkpoint, read_checkpoint, tensor_shapes
from treadle.models.decoder import Batch, Block, Decoder, Sizes
from treadle.models.decoder_layers import Attention, GatedMLP, MixtureOfExperts, embedding_and_head
from treadle.models.decoder_settings import DecoderSettings, RotarySettings
from treadle.models.errors import ModelError
from treadle.models.family import Family, register
from treadle.models.rope import Rotary
from treadle.models.settings import Settings
from treadle.models.tensors import Module, Parameter, Tensors
from treadle.models.text import Tokenizer

__all__ = [
    "Attention",
    "Batch",
    "Block",
    "Checkpoint",
    "Decoder",
    "DecoderSettings",
    "Family",
    "GatedMLP",
    "MixtureOfExperts",
    "ModelError",
    "Module",
    "Parameter",
    "Rotary",
    "RotarySettings",
    "Settings",
    "Sizes",
    "Tensors",
    "Tokenizer",
    "embedding_and_head",
    "families",
    "layers",
    "read_checkpoint",
    "register",
    "tensor_shapes",
]
