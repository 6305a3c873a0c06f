"""From a model's name to its ONNX file, and to the external data beside that.

Everything here blocks. Call it through `threads.in_thread`, so that cancelling ends a download.
"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError
from onnx import ModelProto

from treadle import MissingFileError, WeightFileError
from treadle.models.errors import ModelError
from treadle.models.source import stays_inside

if TYPE_CHECKING:
    from treadle.models.hub import Snapshot

_HUB_FILE = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>[^@:]+\.onnx)(?:@(?P<revision>\w[\w.+/-]*))?", re.ASCII
)
_LARGEST_MESSAGE = 2**31 - 1
"""Protocol Buffers can hold no more, which is why larger models have external data."""


class OnnxFile:
    """A path, or a Hub name such as `owner/model/onnx/model.onnx`, with an optional `@revision`."""

    def __init__(self, source: str | os.PathLike[str], progress: bool = False) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise ModelError(f"expected an ONNX file's path or Hub name, got {source!r:.80}")
        self.name, self._progress = os.fsdecode(source), progress
        self.path = Path(os.path.expanduser(self.name)).absolute()
        self._snapshot: Snapshot | None = None
        if os.path.lexists(self.path):
            return
        parts = _HUB_FILE.fullmatch(self.name) if isinstance(source, str) else None
        if parts is None or os.path.isdir(parts["repo"]) or not stays_inside(parts["file"]):
            raise MissingFileError(
                f"{self.name!r} is not a file. Check the path. "
                "A Hub name is owner/model/file.onnx, with an optional @revision"
            )
        self._find_on_hub(*parts.group("repo", "file", "revision"))

    def _find_on_hub(self, repo: str, file: str, revision: str | None) -> None:
        from treadle.models import hub

        snapshot = self._snapshot = hub.Snapshot(repo, revision)
        self.path = snapshot.root / file
        if not snapshot.isfile(self.path):
            models = [path for path in snapshot.walk() if path.suffix == ".onnx"]
            names = ", ".join(path.relative_to(snapshot.root).as_posix() for path in models)
            choices = f"Name one of: {names}" if models else "It has no ONNX files at all"
            raise MissingFileError(f"{self.name}: the repository has no such file. {choices}")
        snapshot.fetch(self.path, self._progress)

    def read(self) -> ModelProto:
        """The model, without its external data."""
        if not self.path.is_file():
            raise WeightFileError(f"{self.name} is not a regular file. Name the .onnx file itself")
        try:
            if self.path.stat().st_size > _LARGEST_MESSAGE:
                raise WeightFileError(f"{self.name} is over 2 GiB, which no ONNX file can be")
            data = self.path.read_bytes()
        except OSError as error:
            raise WeightFileError(f"{self.name} cannot be read: {error.strerror}") from error
        if data.startswith(b"version https://git-lfs"):
            raise WeightFileError(f"{self.name} is a Git LFS pointer. Run `git lfs pull`")
        try:
            model = ModelProto.FromString(data)
        except DecodeError:
            model = ModelProto()
        if not (model.graph.output and model.opset_import):
            raise WeightFileError(f"{self.name} is cut short, damaged, or not an ONNX file")
        return model

    def data_size(self, location: str) -> int:
        """Of a file of external data. Nothing is downloaded."""
        path = self._beside(location)
        if self._snapshot is not None and self._snapshot.isfile(path):
            return self._snapshot.size(path)
        return self.data_path(location).stat().st_size

    def data_path(self, location: str) -> Path:
        path = self._beside(location)
        if self._snapshot is not None and self._snapshot.isfile(path):
            self._snapshot.fetch(path, self._progress)
        target = Path(os.path.realpath(path))
        if not any(map(target.is_relative_to, self._allowed_folders())):
            raise self._outside(location)
        if not os.path.isfile(target):
            raise MissingFileError(f"{self.name}: its external data {location!r:.200} is missing")
        return target

    def _beside(self, location: str) -> Path:
        if not isinstance(location, str) or not stays_inside(location):
            raise self._outside(location)
        return self.path.parent / location

    def _allowed_folders(self) -> list[Path]:
        """The model's own and, in the Hub's cache, the one that its repository's links lead to."""
        folder = self.path.parent.resolve()
        homes = [each.parent for each in folder.parents if each.name == "snapshots"]
        blobs = [home / "blobs" for home in homes if home.name.startswith("models--")]
        return [folder, *blobs]

    def _outside(self, location: str) -> WeightFileError:
        return WeightFileError(
            f"{self.name}: its external data {location!r:.200} lies outside the model's folder"
        )
