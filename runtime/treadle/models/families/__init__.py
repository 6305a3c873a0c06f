"""The built-in families. Importing a file registers those that it holds."""

from treadle.models.families import gemma3, gpt2, granite, llama, mistral, phi3, qwen

__all__ = ["gemma3", "gpt2", "granite", "llama", "mistral", "phi3", "qwen"]
