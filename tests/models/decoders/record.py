"""Rewrites recorded.json. Run it where PyTorch and transformers are installed:

    PYTHONPATH=tests:examples python tests/models/decoders/record.py LLAMA_CPP_CHECKOUT

It also prints how far Treadle is from transformers over all the logits, of which the tests keep
only sketches.
"""

import dataclasses
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

LLAMA_CPP = Path(sys.argv[1])
sys.path[:0] = str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")

import conversion  # noqa: E402
import gguf  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from models.decoders.cases import BASES, CASES, CONVERTED, IDS, REAL_MODELS  # noqa: E402
from models.decoders.converted import STEPS, rebuild, sources  # noqa: E402
from models.decoders.running import RECORDING, distance, logits_of, sketch  # noqa: E402

TEXT = "The loom's treadle lifts the warp, and the shuttle carries the weft across it. " * 2
UNUSED = re.compile(r"vision_tower|multi_modal_projector|masked_bias")


def reference(source, ids):
    """None unless transformers finds exactly the tensors that it needs."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are in the report.
    )
    faults = [*report["missing_keys"], *report["unexpected_keys"], *report["mismatched_keys"]]
    if not all(UNUSED.search(str(fault)) for fault in faults):
        return None
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def convert(folder):
    """Run llama.cpp's script, but for the vocabulary: it knows only published ones."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    path = folder.with_suffix(".gguf")
    arguments = ["convert", str(folder), "--outtype", "f32", "--outfile", str(path)]
    with (
        mock.patch.object(conversion.get_model_class(architecture), "set_vocab"),
        mock.patch.object(sys, "argv", arguments),
    ):
        runpy.run_path(str(LLAMA_CPP / "convert_hf_to_gguf.py"), run_name="__main__")
    return path


def origin(tensor, given):
    """Which step makes exactly this tensor of which of the checkpoint's, or else its values."""
    alike = {name: source for name, source in given.items() if source.size == tensor.size}
    for step, make in STEPS.items():
        for name, source in alike.items():
            if np.array_equal(make(source), tensor):
                return f"{name}: {step}"
    assert tensor.size <= 16  # Rope's factors.
    return tensor.tolist()


def describe(path, folder):
    reader, given = gguf.GGUFReader(path), sources(folder)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    keys = [key for key in reader.fields if not key.startswith("GGUF.")]
    record = {"metadata": {key: reader.fields[key].contents() for key in keys}, "tensors": {}}
    for name, tensor in tensors.items():
        if name.startswith("blk.0."):
            found = re.sub(r"\.0\.", ".{}.", origin(tensor, given), count=1)
            record["tensors"][name.replace("0", "{}")] = found
        elif not name.startswith("blk."):
            record["tensors"][name] = origin(tensor, given)
    np.testing.assert_equal(rebuild(folder, record), tensors)
    return record


def defaults(family):
    """Of the keys that a family's configuration declares."""
    config = transformers.CONFIG_MAPPING[family]
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return {f.name: f.default for f in dataclasses.fields(config) if f.name not in inherited}


def rounded(logits):
    return None if logits is None else [float(f"{each:.7g}") for each in sketch(logits)]


def dump(recording):
    """One case a line."""
    sections = []
    for section, cases in recording.items():
        lines = [f"{json.dumps(k)}:{json.dumps(v, separators=',:')}" for k, v in cases.items()]
        sections.append(f'"{section}":{{\n' + ",\n".join(lines) + "\n}")
    return "{" + ",\n".join(sections) + "}\n"


def main(scratch):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    recording = {
        "versions": {"transformers": transformers.__version__},
        "defaults": {family: defaults(family) for family in BASES},
        "ids": {},
        "logits": {},
        "gguf": {},
    }
    errors = {}
    for number, (name, case) in enumerate(CASES.items()):
        folder, ids = case.write(scratch / f"tiny{number}"), IDS[: case.length]
        logits = reference(folder, ids)
        recording["logits"][name] = rounded(logits)
        if logits is not None:
            errors[name] = distance(logits_of(folder, ids), logits)
        if (short := name.removeprefix("converted ")) != name and short in CONVERTED:
            path = convert(folder)
            recording["gguf"][short] = describe(path, folder)
            errors[f"{name}, from GGUF"] = distance(logits_of(path, ids), logits)
    for name in REAL_MODELS:
        ids = recording["ids"][name] = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
        logits = reference(name, ids)
        recording["logits"][name] = rounded(logits)
        errors[name] = distance(logits_of(name, ids), logits)
    RECORDING.write_text(dump(recording))
    print(f"Of {len(errors)} comparisons, the furthest:")
    for name in sorted(errors, key=errors.get, reverse=True)[:10]:
        print(f"{errors[name]:.1e} {name}")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
