"""Text to tokens and back, as a checkpoint's own tokenizer does it."""

from treadle.models.text.inputs import Encoded
from treadle.models.text.stream import TextStream
from treadle.models.text.tokenizer import Tokenizer

__all__ = ["Encoded", "TextStream", "Tokenizer"]
