"""The built-in families. Importing a file registers those that it holds."""

from treadle.models.families import (
    bert,
    distilbert,
    gemma3,
    gpt2,
    granite,
    llama,
    mistral,
    mpnet,
    phi3,
    qwen,
)

__all__ = [
    "bert",
    "distilbert",
    "gemma3",
    "gpt2",
    "granite",
    "llama",
    "mistral",
    "mpnet",
    "phi3",
    "qwen",
]
