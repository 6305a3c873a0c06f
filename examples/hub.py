"""Find a model on disk, or fetch it from the Hugging Face Hub."""

import logging
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]


def locate(model: str) -> Path:
    """The path of a local file or folder, or of a Hub model's folder. A cached model is reused."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if path.suffix == ".gguf" or model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{model} is not a file, a folder or a Hub name (owner/model)")

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    needed = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    cached = [try_to_load_from_cache(model, name) for name in needed]
    if all(isinstance(file, str) for file in cached):
        return Path(str(cached[0])).parent
    logging.getLogger("treadle").info("Downloading %s", model)
    return Path(snapshot_download(model, allow_patterns=_FILES))
