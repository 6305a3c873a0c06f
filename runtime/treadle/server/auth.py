"""The API key."""

import hashlib
import hmac

from fastapi import Request

from treadle import InvalidArgumentError
from treadle.server.errors import Refusal


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


class RequireKey:
    """A dependency that refuses a request unless it bears the key."""

    def __init__(self, key: str) -> None:
        key = key.strip()  # One that was read from a file ends in a line break.
        if not (key and key.isascii() and key.isprintable()):
            raise InvalidArgumentError("the API key must be printable ASCII, and not empty")
        self._digest = _digest(key.encode())

    async def __call__(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(given.strip().encode()), self._digest)
        if not matches or scheme.lower() != "bearer":
            raise Refusal(401, "send this server's API key in the header Authorization: Bearer KEY")
