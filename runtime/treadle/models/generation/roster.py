"""The requests under way: from a step's draws to the pieces that their readers get."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from treadle.models.generation.reply import Logprob, Piece, ReplyStream, Usage
from treadle.models.generation.scheduler import EngineStatus, Generation, Share, StepScheduler
from treadle.models.generation.step import Draws
from treadle.models.generation.writer import Writer


class _Client(NamedTuple):
    writer: Writer
    pieces: ReplyStream


class Roster:
    """Any thread may call `plan`, `live` and `deliver`. The rest are for the event loop."""

    def __init__(self, scheduler: StepScheduler) -> None:
        self._scheduler, self._lock = scheduler, threading.Lock()
        self._clients: dict[Generation, _Client] = {}
        self._pending: deque[tuple[ReplyStream, Piece | Usage | Exception]] = deque()
        """Pieces and endings that `announce` has yet to pass to their readers."""

    def __len__(self) -> int:
        return len(self._clients)

    def status(self) -> EngineStatus:
        with self._lock:
            return self._scheduler.status()

    def require_room(self) -> None:
        with self._lock:
            self._scheduler.require_room()

    def add(self, generation: Generation, writer: Writer) -> ReplyStream:
        with self._lock:
            self._scheduler.add(generation)
            client = self._clients[generation] = _Client(writer, ReplyStream())
        return client.pieces

    def fail(self, generation: Generation, error: Exception) -> None:
        """It has no effect on one that has ended."""
        with self._lock:
            self._end(generation, error)
        self.announce()

    def fail_all(self, error: Exception) -> None:
        with self._lock:
            for generation in list(self._clients):
                self._end(generation, error)
        self.announce()

    def announce(self) -> None:
        while self._pending:
            pieces, item = self._pending.popleft()
            if isinstance(item, Piece):
                pieces.put(item)
            else:
                pieces.end(item)

    def plan(self) -> list[Share]:
        with self._lock:
            return self._scheduler.plan()

    def live(self, shares: Sequence[Share]) -> list[Share]:
        return [share for share in shares if share.generation in self._clients]

    def deliver(self, shares: Sequence[Share], draws: Draws) -> bool:
        """Take in a step's results. Returns whether a reply began or ended with them."""
        (tokens, logprobs), end, is_urgent = draws, 0, False
        with self._lock:
            for share in shares:
                generation = share.generation
                start, end = end, end + len(share.guesses) + 1
                if generation not in self._clients:
                    continue
                is_urgent |= share.end == generation.prompt_length
                try:
                    self._deliver(share, tokens[start:end], logprobs[start:end] if logprobs else ())
                except Exception as error:  # Others have their tokens, so it is too late to retry.
                    self._end(generation, error)
                is_urgent |= generation not in self._clients
        return is_urgent

    def _deliver(self, share: Share, drawn: Sequence[int], logprobs: Sequence[Logprob]) -> None:
        generation, tokens = share.generation, self._scheduler.accepted(share, drawn)
        if not tokens:
            self._scheduler.advance(share, ())
            return
        (writer, pieces), count = self._clients[generation], generation.options.logprobs
        own = [] if count is None else [each._replace(top=each.top[:count]) for each in logprobs]
        piece = writer.write(tokens, own)
        self._scheduler.advance(share, piece.tokens)
        self._pending.append((pieces, piece))
        if piece.finish_reason is not None:
            replied = len(generation.tokens) - generation.prompt_length
            self._end(
                generation, Usage(generation.prompt_length, generation.cached_tokens, replied)
            )

    def _end(self, generation: Generation, ending: Usage | Exception) -> None:
        if client := self._clients.pop(generation, None):
            self._scheduler.remove(generation)
            self._pending.append((client.pieces, ending))
