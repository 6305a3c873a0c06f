"""A request's body, from bytes to checked fields, at a cost that no body can make large."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from typing import TypeVar

from anyio.to_thread import run_sync
from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from treadle.server import limits
from treadle.server.errors import Refusal

Body = TypeVar("Body", bound=BaseModel)

_SMALL_BYTES = 4096
"""A body this small is parsed sooner than a thread wakes."""
_LONGEST_NAME = 100


async def read_body(request: Request, kind: type[Body]) -> Body:
    # A web page can post other types to a server on loopback, without asking that server first.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise Refusal(400, "send the body as JSON, with the header Content-Type: application/json")
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data))
    if len(data) <= _SMALL_BYTES:
        return _parse(bytes(data), kind)
    return await run_sync(_parse, bytes(data), kind)


def _check_size(nbytes: int) -> None:
    if nbytes > limits.BODY_BYTES:
        raise Refusal(413, f"the body is over the limit of {limits.BODY_BYTES:,} bytes")


def _parse(data: bytes, kind: type[Body]) -> Body:
    check_structure([data], "the body")
    try:
        fields = from_json(data.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON of valid unicode: {error}") from None
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        path = (*fault["loc"], *fault.get("ctx", {}).get("field", ()))
        param = ".".join(str(step)[:_LONGEST_NAME] for step in path) or None
        reason = fault["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{param or 'the body'}: {reason}", param) from None


def check_structure(documents: Iterable[bytes], what: str) -> None:
    """Count values before parsing them, since a parser keeps every other thread waiting."""
    counts = [_count(data) for data in documents]
    values = sum(each for each, _ in counts)
    structure = sum(each for _, each in counts)
    if values > limits.JSON_VALUES or structure > limits.JSON_STRUCTURE:
        raise Refusal(
            400,
            f"{what} is over the limit of {limits.JSON_VALUES:,} JSON values, "
            f"or of {limits.JSON_STRUCTURE:,} lists, objects and keys",
        )


def _count(data: bytes) -> tuple[int, int]:
    """Its values, and its lists, objects and keys. Past the limit, only a lower bound."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    values = unescaped.count(b'"') // 4  # No value has more quotes than its own and its key's.
    if values > limits.JSON_VALUES:
        return values, 0
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    structure = sum(map(outside_strings.count, (b"[", b"{", b":")))
    return outside_strings.count(b",") + 1, structure
