"""Serve models over HTTP, with OpenAI's API."""

import argparse
import ipaddress
import os
import socket
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync

from treadle.cli.model_options import (
    DEFAULT_ENCODER,
    DEFAULT_MODEL,
    add_model_options,
    count,
    create_backend,
    quantization,
)
from treadle.core.extras import require_extra
from treadle_interfaces import ComputeBackend, InvalidArgumentError

if TYPE_CHECKING:
    from treadle.models import Encoder, LanguageModel

KEY_VARIABLE = "TREADLE_API_KEY"
GRACE_SECONDS = 30
"""How long requests may run on, once the server is told to stop."""


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With neither --model nor --encoder it serves both defaults."
    add_model_options(parser)
    add = parser.add_argument
    add(
        "--encoder",
        action="append",
        default=[],
        help=f"to embed or rerank: a Hub name or a folder; may be repeated ({DEFAULT_ENCODER})",
    )
    add("--slots", type=count, default=16, metavar="N", help="chats that run together (16)")
    add("--context", type=count, metavar="N", help="the most tokens in a chat (the model's own)")
    add("--pages", type=count, metavar="N", help="of 16 tokens, for all chats (as memory allows)")
    add("--max-queued", type=count, default=64, metavar="N", help="chats that may wait (64)")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes a free one (8000)")
    auth = parser.add_mutually_exclusive_group()
    auth.add_argument("--api-key", metavar="KEY", help=f"that clients must send (${KEY_VARIABLE})")
    auth.add_argument("--no-auth", action="store_true", help="allow any --host without a key")


async def run(options: argparse.Namespace) -> None:
    require_extra("server")
    import uvicorn

    from treadle.server import create_app, running

    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    # The port is taken first, so that a clash does not come to light only after a long download.
    with _bound(options.host, options.port, key is not None or options.no_auth) as listener:
        backend = await create_backend(options)
        models = await _models(backend, options)
        app = create_app(backend, models, api_key=key)
        config = uvicorn.Config(app, lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS)
        async with running(app):
            listener.listen(config.backlog)
            print(f"Serving {', '.join(models)} at {_url(listener)}", flush=True)
            await uvicorn.Server(config).serve([listener])


def _bound(host: str, port: int, may_be_open: bool) -> socket.socket:
    """The check is on the address that is bound, whatever name led to it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"serve: --host {host!r} is not an address: {error}") from None
    family, kind, protocol, _, address = min(found)  # IPv4, if the name has both.
    if not may_be_open and not ipaddress.ip_address(address[0]).is_loopback:
        raise InvalidArgumentError(
            f"serve: other machines could reach {host}. "
            f"Set {KEY_VARIABLE} or --api-key, or give --no-auth to let anyone in"
        )
    # Given the protocol, asyncio sets TCP_NODELAY, without which a stream's tokens come in bursts.
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InvalidArgumentError(
            f"serve: cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another --host or --port"
        ) from None
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


async def _models(
    backend: ComputeBackend, options: argparse.Namespace
) -> dict[str, "LanguageModel | Encoder"]:
    """Each goes by the name that it was given on the command line."""
    from treadle.models import Encoder, LanguageModel, locate

    name, encoders = options.model, options.encoder
    if name is None and not encoders:
        name, encoders = DEFAULT_MODEL, [DEFAULT_ENCODER]
    if name in encoders:
        raise InvalidArgumentError(f"serve: {name} is both --model and --encoder. Choose one")
    models: dict[str, LanguageModel | Encoder] = {}
    if name is not None:
        source = await run_sync(locate, name, abandon_on_cancel=True)
        models[name] = LanguageModel(
            backend,
            source,
            quantize=quantization(options, source.is_gguf),
            slots=options.slots,
            context=options.context,
            pages=options.pages,
            max_queued=options.max_queued,
        )
    return models | {encoder: Encoder(backend, encoder) for encoder in encoders}
