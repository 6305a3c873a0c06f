"""From a model's name to its files, on this machine or on the Hugging Face Hub.

Everything here blocks. Call it through `threads.in_thread`, so that cancelling ends a download.
"""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

from treadle import WeightFileError
from treadle.models.errors import ModelError
from treadle.weights import ModelInfo, inspect

if TYPE_CHECKING:
    from treadle.models.hub import Snapshot

MAX_TEXT_BYTES = 256 << 20

_HUB_NAME = re.compile(
    r"""
    (?P<repo>\w[\w.-]*/\w[\w.-]*)
    (?:/(?P<file>[^@:]+\.gguf) | :(?P<tag>[\w.-]+))?
    (?:@(?P<revision>\w[\w.+-]*(?:/\w[\w.+-]*)*))?
    """,
    re.VERBOSE | re.ASCII,
)
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5,6}(?=\.\w+$)")
_GGUF_COMPANION = re.compile(r"^\.|(^|[-_.])mmproj[-_.]|^imatrix", re.IGNORECASE)
"""Hidden files, vision projectors and importance matrices, none of which is a model."""
_ADAPTER_SETTINGS = "adapter_config.json"
_MERGE_ADAPTER = "Merge it into its base model, and name the result"


class Source:
    """A model's files. Make one with `locate`."""

    def __init__(
        self, name: str, path: Path, is_gguf: bool, snapshot: "Snapshot | None" = None
    ) -> None:
        self.name = name
        """For messages."""
        self.is_gguf = is_gguf
        """A GGUF holds the whole model, so the files beside it are not the model's."""
        self._path, self._snapshot = path, snapshot
        self._folder = path.parent if is_gguf or os.path.isfile(path) else path
        self._info: ModelInfo | None = None

    def __repr__(self) -> str:
        return f"<Source {self.name}>"

    def has(self, file: str) -> bool:
        path = self._inside(file)
        if self.is_gguf:
            return False
        if self._snapshot is not None:
            return self._snapshot.isfile(path)
        # A broken link is a file that cannot be read, and must not pass for one that is absent.
        return os.path.lexists(path) and not os.path.isdir(path)

    def text(self, file: str) -> str | None:
        """With no byte-order mark, and "\\n" ending each line. None if there is no such file."""
        if not self.has(file):
            return None
        path = self._inside(file)
        try:
            size = path.stat().st_size if self._snapshot is None else self._snapshot.size(path)
            if size > MAX_TEXT_BYTES:
                raise self._error(f"{file} has {size:,} bytes, but the limit is {MAX_TEXT_BYTES:,}")
            if self._snapshot is not None:
                self._snapshot.fetch(path)
            if not path.is_file():
                raise self._error(f"{file} is not a regular file")
            data = path.read_bytes()
            is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell saves text.
            text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        except OSError as error:
            raise self._error(f"{file} cannot be read: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise self._error(
                f"{file} is not text, at byte {error.start}. Save it as UTF-8"
            ) from None
        if text.startswith("version https://git-lfs"):
            raise self._error(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull`")
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

    def json(self, file: str) -> Any:
        """None if there is no such file."""
        text = self.text(file)
        if text is None:
            return None
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._error(f"{file} is not valid JSON: {error}. Download it again") from None
        if value is None:
            raise self._error(f"{file} holds only null. Download it again")
        return value

    def within(self, subfolder: str) -> "Source":
        """A part of the model that has its own settings and weights."""
        folder = self._inside(subfolder)
        if folder == self._folder:
            return self
        if self.is_gguf:
            raise self._error(f"a GGUF has no folder {subfolder!r}")
        return Source(f"{self.name}/{subfolder}", folder, False, self._snapshot)

    def inspect(self) -> ModelInfo:
        """The model's tensors, from headers alone. No weights are downloaded."""
        if self._info is None:
            is_here = os.path.isfile(self._path) and not _SHARD_NUMBER.search(self._path.name)
            try:
                info = inspect(self._path, filesystem=None if is_here else self._snapshot)
            except WeightFileError as error:
                raise ModelError(self._renamed(str(error))) from None
            if self.is_gguf and info.metadata.get("general.type") == "adapter":
                raise self._error(
                    f"this is a LoRA adapter (general.type is adapter). {_MERGE_ADAPTER}"
                )
            self._info = info
        return self._info

    def download(self, progress: bool = True) -> Path:
        """Fetch the weights, unless they are here, and return what to give `weights.load`."""
        self.inspect()
        if self._snapshot is not None:
            self._snapshot.fetch_opened(self._folder, progress)
        return self._path

    def _inside(self, name: str) -> Path:
        if not isinstance(name, str) or not stays_inside(name):
            raise self._error(f"{name!r:.200} is not the name of a file within the model")
        return self._folder / name

    def _renamed(self, message: str) -> str:
        """A Hub model goes by its name, since its folder in the cache may not exist yet."""
        if self._snapshot is None:
            return message
        return message.replace(str(self._snapshot.root), self._snapshot.repo)

    def _error(self, reason: str) -> ModelError:
        return ModelError(f"{self.name}: {reason}")


def locate(source: Source | str | os.PathLike[str]) -> Source:
    """Find a folder, a weight file or a Hub model. A path that exists comes before a Hub name."""
    if isinstance(source, Source):
        return source
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ModelError(f"expected a model's folder, file or Hub name, got {source!r:.80}")
    name = os.fsdecode(source)
    path = Path(os.path.expanduser(name))
    if os.path.lexists(path):
        try:
            found = _on_disk(name, path.absolute())
        except OSError as error:
            raise ModelError(f"{name} cannot be read: {error.strerror}") from error
    elif isinstance(source, str) and (parts := _hub_name(name)):
        found = _on_hub(name, parts)
    else:
        raise ModelError(
            f"{name!r} is not a file, a folder or a Hub name. Check the path. A Hub name is "
            "owner/model, owner/model:Q4_K_M or owner/model/file.gguf, with an optional @revision"
        )
    if found.has(_ADAPTER_SETTINGS):
        raise ModelError(f"{name}: this is a LoRA adapter ({_ADAPTER_SETTINGS}). {_MERGE_ADAPTER}")
    return found


def _hub_name(name: str) -> re.Match[str] | None:
    revision_last = re.sub(r"(@[^:]+)(:.+)$|(@[^/]+)(/.+\.gguf)$", r"\2\4\1\3", name)
    parts = _HUB_NAME.fullmatch(revision_last)
    if parts is None or parts["repo"].endswith((".gguf", ".safetensors", ".json")):
        return None
    if parts["file"] and (os.path.isdir(parts["repo"]) or not stays_inside(parts["file"])):
        return None
    return parts


def _on_disk(name: str, path: Path) -> Source:
    if path.is_dir():
        gguf = _default_gguf(name, path, list(path.iterdir()))
        return Source(name, gguf or path, gguf is not None)
    if not path.is_file():
        raise ModelError(f"{name} is a broken link, or not a regular file")
    with path.open("rb") as stream:
        is_gguf = stream.read(4) == b"GGUF" or path.suffix == ".gguf"
    index = path.with_name(_SHARD_NUMBER.sub("", path.name) + ".index.json")
    is_shard = _SHARD_NUMBER.search(path.name) and index.is_file()
    return Source(name, index if is_shard else path, is_gguf)


def _on_hub(name: str, parts: re.Match[str]) -> Source:
    from treadle.models.hub import Snapshot

    repo, revision, file, tag = parts.group("repo", "revision", "file", "tag")
    snapshot = Snapshot(repo, revision)
    try:
        gguf = _hub_gguf(name, snapshot, file, tag)
    except ModelError:
        if not (snapshot.may_be_stale and (file or tag)):
            raise
        from treadle.models.hub_client import latest

        # The file may be newer than the cached commit. Look before moving the cache on from that,
        # so that a typing slip leaves the cached files in use.
        _hub_gguf(name, Snapshot(repo, latest(repo, revision)), file, tag)
        snapshot = Snapshot(repo, revision, refresh=True)
        gguf = _hub_gguf(name, snapshot, file, tag)
    return Source(name, gguf or snapshot.root, gguf is not None, snapshot)


def _hub_gguf(name: str, snapshot: "Snapshot", file: str | None, tag: str | None) -> Path | None:
    """The GGUF that a Hub name stands for, if any."""
    root = snapshot.root
    if file is None and tag is None:
        if _has_safetensors(snapshot.listdir(root)):
            return None
        return _default_gguf(name, root, snapshot.walk())
    if file is not None and snapshot.isfile(root / file):
        return root / file
    models = _gguf_models(snapshot.walk())
    matches = [] if tag is None else _tagged(models, tag)
    if not matches:
        choices = f"Name one of: {_choices(root, models)}" if models else "It has none at all"
        raise ModelError(f"{name}: the repository has no such GGUF. {choices}")
    return _only(name, root, matches)


def _default_gguf(name: str, folder: Path, files: list[Path]) -> Path | None:
    """A folder's GGUF model, unless it has safetensors, which come first."""
    names = [file.name for file in files if file.parent == folder]
    if _has_safetensors(names) or _ADAPTER_SETTINGS in names:
        return None
    models = _gguf_models(files)
    return _only(name, folder, models) if models else None


def _has_safetensors(names: list[str]) -> bool:
    return any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names)


def _gguf_models(files: Iterable[Path]) -> list[Path]:
    """The first shard of each."""
    models: dict[str, Path] = {}
    for file in sorted(files):
        if file.suffix == ".gguf" and not _GGUF_COMPANION.search(file.name):
            models.setdefault(_SHARD_NUMBER.sub("", str(file)), file)
    return list(models.values())


def _tagged(models: list[Path], tag: str) -> list[Path]:
    """Those whose names have the tag as a whole part. Q4_K is not Q4_K_M, and F16 is not BF16."""
    pattern = re.compile(rf"(^|[-_.]){re.escape(tag)}[-.]", re.IGNORECASE)
    return [model for model in models if pattern.search(model.name)]


def _only(name: str, folder: Path, models: list[Path]) -> Path:
    if len(models) > 1:
        raise ModelError(
            f"{name} holds several GGUF models. Add / and one of these: {_choices(folder, models)}"
        )
    return models[0]


def _choices(folder: Path, models: list[Path]) -> str:
    return ", ".join(model.relative_to(folder).as_posix() for model in models)


def stays_inside(name: str) -> bool:
    """On any system, since the name may come from a stranger's file."""
    paths = PurePosixPath(name), PureWindowsPath(name)
    return name.isprintable() and not any(path.anchor or ".." in path.parts for path in paths)
