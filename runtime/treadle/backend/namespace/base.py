"""What every part of the namespace works with."""

from typing import Any

from treadle.backend.dispatch import Dispatcher
from treadle.backend.factory import Factory


class Part:
    _dispatcher: Dispatcher
    _ops: Any
    _factory: Factory
