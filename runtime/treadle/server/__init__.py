"""An HTTP application that speaks OpenAI's API. This needs the `server` extra."""

from treadle.server.app import create_app, running

__all__ = ["create_app", "running"]
