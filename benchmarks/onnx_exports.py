"""The ONNX files that benchmarks share, downloaded or exported from PyTorch on first use.

`python -m benchmarks.onnx_exports [NAME ...]` makes them ahead of time. They are kept in the
user's cache, or in the folder that `TREADLE_ONNX_MODELS` names.
"""

import os
import shutil
import sys
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

FOLDER = Path(
    os.environ.get("TREADLE_ONNX_MODELS") or platformdirs.user_cache_path("treadle-benchmarks")
)


class Export(NamedTuple):
    """A model of transformers. Each input's axes have a size, or a name if they are dynamic."""

    repo: str
    architecture: str
    inputs: dict[str, tuple[int | str, ...]]
    outputs: tuple[str, ...]
    part: str = ""
    """The submodule to export, if not the whole."""


_TOKENS = "batch", "length"
_IMAGES = {"pixel_values": ("batch", 3, "height", "width")}
_EXAMPLE_SIZES = {"batch": 2, "length": 24, "height": 224, "width": 256, "samples": 8000}

_MINILM = Export(
    "sentence-transformers/all-MiniLM-L6-v2",
    "AutoModel",
    {"input_ids": _TOKENS, "attention_mask": _TOKENS, "token_type_ids": _TOKENS},
    ("last_hidden_state",),
)
_RESNET = Export("microsoft/resnet-50", "AutoModelForImageClassification", _IMAGES, ("logits",))

EXPORTS = {
    "minilm-torchscript": _MINILM,
    "resnet50-torchscript": _RESNET,
    "minilm-dynamo": _MINILM,
    "resnet50-dynamo": _RESNET,
    "bert-base-torchscript": _MINILM._replace(repo="google-bert/bert-base-uncased"),
    "vit-dynamo": Export(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        {"pixel_values": ("batch", 3, 224, 224)},
        ("logits",),
    ),
    "wav2vec2-torchscript": Export(
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        {"input_values": ("batch", "samples")},
        ("logits",),
    ),
    "whisper-encoder-dynamo": Export(
        "openai/whisper-tiny",
        "AutoModel",
        {"input_features": ("batch", 80, 3000)},
        ("last_hidden_state",),
        part="encoder",
    ),
    "detr-torchscript": Export(
        "facebook/detr-resnet-50", "AutoModelForObjectDetection", _IMAGES, ("logits", "pred_boxes")
    ),
}
"""A name ends with the exporter that is used."""

DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def _detr_without_timm(repo: str) -> dict[str, Any]:
    """Options that load DETR's backbone as transformers' own ResNet, which names it otherwise."""
    from transformers import DetrConfig, ResNetConfig

    names = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
    }
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for at in range(3):
        parts[f"conv{at + 1}"] = f"layer.{at}.convolution"
        parts[f"bn{at + 1}"] = f"layer.{at}.normalization"
    for stage, (old, new) in product(range(4), parts.items()):
        names[rf"layer{stage + 1}\.(\d+)\.{old}\."] = rf"encoder.stages.{stage}.layers.\1.{new}."
    config = DetrConfig.from_pretrained(repo)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    return {"config": config, "key_mapping": names}


def _load(export: Export) -> Any:
    import transformers

    options = _detr_without_timm(export.repo) if "detr" in export.repo else {}
    architecture = getattr(transformers, export.architecture)
    model, found = architecture.from_pretrained(export.repo, output_loading_info=True, **options)
    # wav2vec2's checkpoint leaves out a vector that only training uses.
    if missing := [name for name in found["missing_keys"] if "masked_spec_embed" not in name]:
        raise RuntimeError(f"{export.repo} has no weights for {missing}")
    return model.get_submodule(export.part)


def _export(export: Export, path: Path, dynamo: bool) -> None:
    import torch

    class Positional(torch.nn.Module):
        """The exporters want tensors in order, where transformers takes and gives them by name."""

        def __init__(self) -> None:
            super().__init__()
            self.model = _load(export)

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            results = self.model(**dict(zip(export.inputs, tensors, strict=True)))
            return tuple(results[name] for name in export.outputs)

    examples, dynamic = [], {}
    for name, axes in export.inputs.items():
        shape = [_EXAMPLE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
        examples.append(torch.ones(shape, dtype=torch.int64 if axes == _TOKENS else torch.float32))
        dynamic[name] = {at: axis for at, axis in enumerate(axes) if isinstance(axis, str)}
    options: dict[str, Any] = {"dynamic_axes": dynamic, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(dynamic.values()),), "external_data": False}
    with torch.no_grad():
        torch.onnx.export(
            Positional().eval(),
            tuple(examples),
            path,
            input_names=list(export.inputs),
            output_names=list(export.outputs),
            dynamo=dynamo,
            **options,
        )


def onnx_file(name: str) -> Path:
    """`name` is a key of `EXPORTS` or `DOWNLOADS`."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        if name in DOWNLOADS:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(*DOWNLOADS[name]), draft)
        else:
            _export(EXPORTS[name], draft, dynamo=name.endswith("-dynamo"))
        draft.replace(path)
    return path


def dynamic_int8(path: Path) -> Path:
    """ONNX Runtime's 8-bit form of a file. Its convolutions are faster left in float32."""
    from onnxruntime.quantization import quantize_dynamic

    quantized = path.with_name(f"{path.stem}-dynamic-int8.onnx")
    if not quantized.exists():
        draft = quantized.with_suffix(".part")
        quantize_dynamic(path, draft, op_types_to_quantize=["MatMul", "Gemm"])
        draft.replace(quantized)
    return quantized


if __name__ == "__main__":
    for name in sys.argv[1:] or [*DOWNLOADS, *EXPORTS]:
        print(onnx_file(name))
