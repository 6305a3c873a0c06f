"""From a path to the tensors of a whole model: the kind of file, and where its shards are."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from treadle.core.jobs import current
from treadle.weights import gguf_header, safetensors_header
from treadle.weights.file import MAX_SHARDS, MAX_TENSORS, Entry, File, Header, RemoteFile, accessing
from treadle.weights.filesystem import FileSystem
from treadle_interfaces import InvalidArgumentError, MissingFileError, WeightFileError

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>\.\w+)")

_FOLDER_PREFERENCE = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"[^.].*\.safetensors\.index\.json",
    r"[^.].*\.safetensors",
    r"[^.].*\.gguf",
    r"(pytorch_model|consolidated|model).*\.(bin|pt|pth)",  # Only to say what they are.
)

_PICKLE = "which can run code when loaded. Use the model's safetensors or GGUF files"
_IMPOSTORS = {
    rb"\Z": "empty. Download it again",
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "an HTML page, probably a server's error. Check the URL",
    rb"PK\x03\x04": f"a zip archive, probably a PyTorch pickle, {_PICKLE}",
    rb"\x80[\x02-\x05]": f"a Python pickle, {_PICKLE}",
    rb"lmgg|fmgg|tjgg": "in the GGML format that GGUF replaced. Use a GGUF of the model",
    rb"\x89HDF": "an HDF5 file. Use the model's safetensors or GGUF files",
    rb"\x93NUMPY": "a NumPy array. Read it with numpy.load, and store it with weights.put",
    rb"\0{64}": "blank at the start, like an unfinished download. Download it again",
}


def read_model(location: str | os.PathLike[str], filesystem: FileSystem | None = None) -> Header:
    """The headers of a file, of all the shards that belong with it, or of a folder's model."""
    if not isinstance(location, str | os.PathLike) or "\0" in (name := os.fsdecode(location)):
        raise InvalidArgumentError(f"expected the path of a model, got {location!r:.80}")
    # Links stay unresolved: in the Hugging Face cache, only they have the shards' names.
    path = Path(name)
    if filesystem is None:
        if re.fullmatch(r"[\w-]+/[\w.-]+", name) and not os.path.lexists(path.parent):
            raise MissingFileError(f"{name} does not exist. If it is a Hub name, download it first")
        in_folder = os.path.isdir(path)
        file = File(_choose(path, os.listdir) if in_folder else path)
    else:
        in_folder = filesystem.isdir(path)
        file = RemoteFile(_choose(path, filesystem.listdir) if in_folder else path, filesystem)
    match _identify(file):
        case "gguf":
            return _merge(_gguf_shards(file))
        case "index":
            return _merge(_indexed_shards(file))
        case "safetensors":
            paths = _siblings(file) if in_folder else [path]
            return _merge(_read_shard(file.sibling(shard), "safetensors") for shard in paths)


def _choose(folder: Path, listdir: Callable[[Path], list[str]]) -> Path:
    """The file that stands for a folder's model."""
    with accessing(folder):
        names = sorted(listdir(folder))
    for pattern in _FOLDER_PREFERENCE:
        matches = [name for name in names if re.fullmatch(pattern, name)]
        models = {_SHARD.sub(r"\g<stem> \g<count>", name): name for name in reversed(matches)}
        if len(models) > 1:
            choices = ", ".join(sorted(models.values()))
            raise WeightFileError(f"{folder} holds several models. Name one of: {choices}")
        if models:
            return folder / matches[0]
    raise MissingFileError(f"{folder} holds no .safetensors or .gguf file")


def _identify(file: File) -> Literal["gguf", "safetensors", "index"]:
    """Go by the content, since a failed download has the right name."""
    with file.open() as stream:
        head = stream.read(256)
    if head.startswith(gguf_header.MAGIC):
        return "gguf"
    if b"\0" in head[:8] and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*["}]', head):
        return "index"
    for signature, description in _IMPOSTORS.items():
        if re.match(signature, head):
            raise file.error(f"this file is {description}")
    raise file.error(
        f"this is neither GGUF nor safetensors: its {file.size:,} bytes start {head[:24]!r}"
    )


def _siblings(file: File) -> list[Path]:
    """All the shards that a name such as `model-00002-of-00003.gguf` implies."""
    path = file.path
    match = _SHARD.fullmatch(path.name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [path]
    file.require_within(int(match["count"]), MAX_SHARDS, "shards")
    return [
        path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}")
        for number in range(1, int(match["count"]) + 1)
    ]


def _read_shard(file: File, kind: Literal["gguf", "safetensors"]) -> Header:
    current.job.checkpoint()
    if _identify(file) != kind:
        raise file.error(f"this shard is not a {kind} file, as the rest of the model is")
    return gguf_header.read(file) if kind == "gguf" else safetensors_header.read(file)


def _gguf_shards(file: File) -> list[Header]:
    given = gguf_header.read(file)
    count = given.metadata.get("split.count", 1)
    if count in (0, 1):  # Merging shards leaves 0.
        return [given]
    paths = _siblings(file)
    if len(paths) != count:
        raise file.error(
            f"this is one of {count!r:.20} shards, but its name does not lead to the others. "
            "Shards have names like model-00001-of-00003.gguf"
        )
    shards = [
        given if path == file.path else _read_shard(file.sibling(path), "gguf") for path in paths
    ]
    total = sum(len(shard.entries) for shard in shards)
    for number, (path, shard) in enumerate(zip(paths, shards, strict=True)):
        for key, value in ("no", number), ("count", count), ("tensors.count", total):
            if (stated := shard.metadata.get(f"split.{key}", value)) != value:
                raise WeightFileError(
                    f"{path}: split.{key} is {stated!r:.20}, not {value}. "
                    "The shards are misnamed, or come from different models"
                )
    return shards


def _indexed_shards(index: File) -> Iterable[Header]:
    homes = safetensors_header.read_index(index)
    absent = dict(homes)
    for name in sorted(set(homes.values())):
        entries, metadata = _read_shard(index.sibling(index.path.parent / name), "safetensors")
        # Where shards repeat a tensor, the index says which copy counts.
        entries = [entry for entry in entries if homes.get(entry.name, name) == name]
        for entry in entries:
            absent.pop(entry.name, None)
        yield Header(entries, metadata)
    for tensor, name in absent.items():
        raise index.error(f"tensor {tensor!r} should be in {name}, but is not")


def _merge(shards: Iterable[Header]) -> Header:
    """Where shards repeat a metadata key, the first one's value stands."""
    entries: dict[str, Entry] = {}
    metadata: dict[str, Any] = {}
    for shard in shards:
        for key, value in shard.metadata.items():
            metadata.setdefault(key, value)
        for entry in shard.entries:
            if entries.setdefault(entry.name, entry) is not entry:
                raise entry.file.error(f"tensor {entry.name!r} appears twice in the model")
            entry.file.require_within(len(entries), MAX_TENSORS, "tensors")
    return Header(list(entries.values()), metadata)
