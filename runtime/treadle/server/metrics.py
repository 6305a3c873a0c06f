"""The server's Prometheus metrics. Most are read at each scrape, so tokens pay nothing for them."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace

from prometheus_client import Histogram, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from treadle import ComputeBackend
from treadle.models import Encoder, LanguageModel
from treadle.serving import Scheduler
from treadle.serving.metrics import Collector

_FIRST_TOKEN_BOUNDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60
_GAUGES = {
    "running": ("treadle_running_replies", "Replies in the batch."),
    "pages": ("treadle_pages", "Pages in the cache."),
    "free_pages": ("treadle_free_pages", "Pages that no reply holds."),
    "cached_pages": ("treadle_cached_pages", "Free pages that still hold a prefix."),
}
_COUNTERS = {
    "prompt_tokens": ("treadle_prompt_tokens", "Tokens in prompts."),
    "cached_tokens": ("treadle_cached_tokens", "Prompt tokens found in the prefix cache."),
    "generated_tokens": ("treadle_generated_tokens", "Tokens in replies."),
    "guessed_tokens": ("treadle_guessed_tokens", "Tokens that speculation guessed."),
    "accepted_tokens": ("treadle_accepted_tokens", "Guesses that were right."),
    "set_aside": ("treadle_set_aside", "Times that a reply was preempted for its pages."),
}
"""Both go by the fields of a language model's status."""


class Metrics(registry.Collector):
    """A job, in the metrics of `treadle.serving`, is here one reply or one call of an encoder."""

    def __init__(
        self,
        backend: ComputeBackend,
        language_models: Mapping[str, LanguageModel],
        encoders: Mapping[str, Encoder],
    ) -> None:
        self._language_models, self._encoders = language_models, encoders
        self._accounts = Scheduler([backend])  # It runs nothing: the models have their own queues.
        self._first_token = Histogram(
            "treadle_time_to_first_token_seconds",
            "From asking for a reply to its first token.",
            ["model"],
            registry=None,
            buckets=_FIRST_TOKEN_BOUNDS,
        )
        for name in language_models:
            self._first_token.labels(name)  # So that it is there before the first request.

    @contextmanager
    def counting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._accounts.statistics.errors[type(error).__name__] += 1
            raise

    def note_first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(model).observe(seconds)
        self._accounts.statistics.waiting.add(seconds)

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._accounts.statistics.running.add(time.perf_counter() - start)

    def collect(self) -> Iterator[Metric]:
        statuses = {name: model.status() for name, model in self._language_models.items()}
        queues = {
            "chat": SimpleNamespace(queued=sum(status.queued for status in statuses.values())),
            "embeddings": SimpleNamespace(queued=sum(e.queued for e in self._encoders.values())),
        }
        yield from Collector(self._accounts, queues).collect()
        yield from self._first_token.collect()
        for kind, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for field, (metric, meaning) in table.items():
                family = kind(metric, meaning, labels=["model"])
                for name, status in statuses.items():
                    family.add_metric([name], getattr(status, field))
                yield family
