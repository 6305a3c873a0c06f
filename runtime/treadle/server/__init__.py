"""An HTTP application that speaks OpenAI's API. This needs the `server` extra."""

from treadle.core.extras import require_extra

require_extra("server", __name__)

from treadle.server.app import create_app, running

__all__ = ["create_app", "running"]
