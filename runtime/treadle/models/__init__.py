"""Name a checkpoint, and it runs right or is refused."""

from treadle.models import families, layers
from treadle.models.checkpoint import Checkpoint, read_checkpoint, tensor_shapes
from treadle.models.decoder import Batch, Block, Decoder, Sizes
from treadle.models.errors import ModelError
from treadle.models.family import Family, register
from treadle.models.settings import Settings
from treadle.models.tensors import Module, Parameter, Tensors

__all__ = [
    "Batch",
    "Block",
    "Checkpoint",
    "Decoder",
    "Family",
    "ModelError",
    "Module",
    "Parameter",
    "Settings",
    "Sizes",
    "Tensors",
    "families",
    "layers",
    "read_checkpoint",
    "register",
    "tensor_shapes",
]
