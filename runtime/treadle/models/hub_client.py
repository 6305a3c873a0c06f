"""Requests to the Hugging Face Hub. This is slow to import, and a cached model never needs it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils
from huggingface_hub.utils import httpx
from huggingface_hub.utils.tqdm import tqdm

from treadle.models.errors import ModelError
from treadle.models.threads import checkpoint

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def resolve(repo: str, revision: str | None) -> str:
    """The commit that a branch or a tag stands for. The cache remembers it."""
    with _explaining(repo, "this is no file or folder. A Hub model of this name"):
        return hub.resolve_revision(repo, revision=revision).resolved


def latest(repo: str, revision: str | None) -> str:
    """The same, but the cache goes on pointing to the commit that it has."""
    with _explaining(repo, "this GGUF"):
        return str(hub.model_info(repo, revision=revision).sha)


def list_files(
    repo: str, revision: str | None, commit: str, needed_for: str
) -> dict[str, int | None]:
    """The names of a commit's files, and their sizes where the Hub gives them."""
    with _explaining(repo, needed_for):
        with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves a list.
            tree = hub.get_cached_repo_tree(repo, revision=commit)
            return {file.path: file.size for file in tree}
        # By its revision first, since a mirror may not describe a model by its commit.
        info = hub.model_info(repo, revision=revision, files_metadata=True)
        if info.sha != commit:
            info = hub.model_info(repo, revision=commit, files_metadata=True)
        if info.siblings is None:
            raise ModelError(f"{repo}: the Hub did not list its files. Check HF_ENDPOINT")
        return {file.rfilename: file.size for file in info.siblings}


def file_size(repo: str, commit: str, file: str) -> int:
    with _explaining(repo, file):
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=commit)).size
    if size is None:
        raise ModelError(f"{repo}: the Hub did not give the size of {file}. Check HF_ENDPOINT")
    return size


def download(repo: str, commit: str, file: str, progress: bool) -> None:
    """Put a file in the cache, whole or not at all."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            if not progress:
                options["disable"] = True
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        # The client calls this for each chunk that arrives over HTTP, even if the bar is hidden.
        def update(self, n: float = 1) -> bool | None:
            checkpoint()
            return super().update(n)

    with _explaining(repo, file):
        hub.hf_hub_download(repo, file, revision=commit, tqdm_class=Bar)


def read_range(repo: str, commit: str, file: str, start: int, stop: int) -> bytes:
    """Some of a file's bytes. A server that sends the whole file instead is cut off after them."""
    url = hub.hf_hub_url(repo, file, revision=commit)
    headers = utils.build_hf_headers()
    headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _explaining(repo, file),
        utils.http_stream_backoff(
            "GET", url, headers=headers, timeout=timeout, max_retries=2
        ) as response,
    ):
        utils.hf_raise_for_status(response)
        first = start if response.status_code == httpx.codes.PARTIAL_CONTENT else 0
        data = bytearray()
        for chunk in response.iter_bytes():
            checkpoint()
            data += chunk
            if first == 0 and len(data) >= stop:
                break
        if first + len(data) < stop:
            raise ModelError(f"{repo}: the Hub sent only part of {file}. Try again")
        return bytes(data[start - first : stop - first])


@contextmanager
def _explaining(repo: str, needed: str) -> Iterator[None]:
    """Turn the client's errors into ones that give the cure."""
    checkpoint()
    try:
        yield
    except (
        OSError,
        httpx.HTTPError,
        errors.HFValidationError,
        errors.RevisionResolutionError,
    ) as error:
        raise ModelError(f"{repo}: {_explain(error, repo, needed)}") from error


def _explain(error: BaseException, repo: str, needed: str) -> str:
    missing = f"{needed} is not in the cache"
    page = f"{constants.ENDPOINT}/{repo}"
    match error:
        case errors.GatedRepoError():
            return f"this model is gated. Ask for access at {page}, then {_LOG_IN}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                "this is no file or folder, and the Hub has no model of this name. "
                f"Check the spelling. If the model is private, {_LOG_IN}"
            )
        case errors.RevisionNotFoundError():
            return (
                "the Hub has no such revision. After @, name a branch, a tag or a commit. "
                f"If you named none, the cached commit is gone: run `hf download {repo}`"
            )
        case errors.LocalEntryNotFoundError() | errors.RevisionResolutionError() if error.__cause__:
            return _explain(error.__cause__, repo, needed)
        case errors.OfflineModeIsEnabled():
            return f"{missing}, and HF_HUB_OFFLINE is set. Run once without that"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            cure = (
                f"Check the name, and {_LOG_IN}" if status in (401, 403, 404) else "Try again later"
            )
            return f"{missing}, and the Hub answered with status {status}. {cure}"
        case httpx.HTTPError():
            return f"{missing}, and {page} cannot be reached ({error}). Check the network"
        case _:
            return f"{needed} could not be downloaded: {error}"
