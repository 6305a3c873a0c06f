"""One commit of a model on the Hugging Face Hub, seen as its folder in the Hub's cache.

The cache may hold any part of the model. Only the commit's list of files says what the whole is,
so that list is kept too. What is cached is read directly, with no request and no slow import:

    models--owner--model/
        refs/main                   the commit
        snapshots/COMMIT/FILE       a whole file
        .no_exist/COMMIT/FILE       a file that the commit is known to lack
        treadle/COMMIT.json         the name and size of each of the commit's files
"""

import io
import json
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

_FIRST_REQUEST_BYTES = 128 << 10
_USUAL_WEIGHTS = "model.safetensors", "model.safetensors.index.json"


class Snapshot:
    """A `FileSystem`. Paths are where the files are, or will be once downloaded."""

    def __init__(self, repo: str, revision: str | None, refresh: bool = False) -> None:
        self.repo, self._revision = repo, revision
        cache = Path(constants.HF_HUB_CACHE).expanduser()
        self._home = cache / f"models--{repo.replace('/', '--')}"
        remembered = None if refresh else self._remembered(revision or "main")
        self.may_be_stale = remembered not in (None, revision) and not constants.is_offline_mode()
        """Whether asking the Hub might give a later commit."""
        if remembered is None:
            from treadle.models import hub_client

            self.commit = hub_client.resolve(repo, revision)
        else:
            self.commit = remembered
        self.root = self._home / "snapshots" / self.commit
        self._list_path = self._home / "treadle" / f"{self.commit}.json"
        self._sizes: dict[str, int | None] | None = None
        with suppress(OSError, ValueError):  # A damaged list is fetched again.
            self._sizes = json.loads(self._list_path.read_bytes())
        self._heads: dict[Path, bytearray] = {}

    def _remembered(self, revision: str) -> str | None:
        """The revision's commit, if some of its files are cached."""
        with suppress(OSError, ValueError):
            revision = (self._home / "refs" / revision).read_text().strip()
        is_commit = re.fullmatch("[0-9a-f]{40}", revision)
        return revision if is_commit and (self._home / "snapshots" / revision).is_dir() else None

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _listing(self, needed_for: str = "the list of its files") -> dict[str, int | None]:
        if self._sizes is None:
            from treadle.models import hub_client

            self._sizes = hub_client.list_files(self.repo, self._revision, self.commit, needed_for)
            with suppress(OSError):  # The cache may be read-only.
                _write_whole(self._list_path, json.dumps(self._sizes))
        return self._sizes

    def isfile(self, path: Path) -> bool:
        name = self._name(path)
        if path.is_file():
            return True
        if (self._home / ".no_exist" / self.commit / name).is_file():
            return False
        return name in self._listing(f"{name}, if the model has one,")

    def isdir(self, path: Path) -> bool:
        if path == self.root or path.exists():
            return not path.is_file()
        return any(
            (self.root / name).parent.is_relative_to(path)
            for name in self._listing(self._name(path))
        )

    def listdir(self, path: Path) -> list[str]:
        # These come before any other weights, so it does not matter what else the folder has.
        if self._sizes is None and any((path / name).is_file() for name in _USUAL_WEIGHTS):
            return os.listdir(path)
        needed = self._name(path / _USUAL_WEIGHTS[0])
        files = (
            self.root / name for name in self._listing(f"{needed}, or any weights in its place,")
        )
        return [file.name for file in files if file.parent == path]

    def walk(self) -> list[Path]:
        """Every file of the commit."""
        return [self.root / name for name in self._listing()]

    def size(self, path: Path) -> int:
        if path.is_file():
            return path.stat().st_size
        if not self.isfile(path):
            raise FileNotFoundError(path)
        name, sizes = self._name(path), self._listing()
        size = sizes[name]
        if size is None:
            from treadle.models import hub_client

            size = sizes[name] = hub_client.file_size(self.repo, self.commit, name)
        return size

    def open(self, path: Path) -> io.BufferedReader:
        """Weights that are not cached are read from the Hub, no further than need be."""
        if path.suffix == ".json":
            self.fetch(path)
        head = self._heads.setdefault(path, bytearray())
        if path.is_file():
            return path.open("rb")
        return io.BufferedReader(_RemoteStream(self, self._name(path), self.size(path), head))

    def fetch(self, path: Path, progress: bool = False) -> None:
        if not path.is_file():
            from treadle.models import hub_client

            hub_client.download(self.repo, self.commit, self._name(path), progress)

    def fetch_opened(self, folder: Path, progress: bool) -> None:
        """Download each file within `folder` whose header has been read."""
        for path in list(self._heads):
            if path.is_relative_to(folder):
                self.fetch(path, progress)
                self._heads[path] = bytearray()


class _RemoteStream(io.RawIOBase):
    """A file on the Hub. `head` keeps its first bytes, and doubles whenever a read goes past it."""

    def __init__(self, snapshot: Snapshot, name: str, size: int, head: bytearray) -> None:
        self._file = snapshot.repo, snapshot.commit, name
        self._size, self._head, self._at = size, head, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        from treadle.models import hub_client

        have, end = len(self._head), min(self._at + len(buffer), self._size)
        if end > have:
            stop = min(max(end, 2 * have, _FIRST_REQUEST_BYTES), self._size)
            self._head[have:stop] = hub_client.read_range(*self._file, have, stop)
        data = self._head[self._at : end]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _write_whole(path: Path, text: str) -> None:
    """Another process sees all of the file, or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
