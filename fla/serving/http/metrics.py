"""The server's figures for Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fla.serving.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Any]:
        stats = self._engine.stats
        yield GaugeMetricFamily("fla_waiting", "Replies in the engine's queue", stats.waiting)
        yield GaugeMetricFamily("fla_running", "Replies that hold a slot", stats.running)
        yield GaugeMetricFamily("fla_used_pages", "KV pages of requests and of the prefix cache", stats.used_pages)
        yield GaugeMetricFamily("fla_pages", "KV pages in the pool", stats.total_pages)
        yield GaugeMetricFamily("fla_prefix_cache_bytes", "Memory that snapshots hold", stats.prefix_cache_bytes)
        yield CounterMetricFamily("fla_prefilled_tokens", "Prompt tokens read", stats.prefilled_tokens)
        yield CounterMetricFamily("fla_cached_tokens", "Prompt tokens found in the prefix cache", stats.cached_tokens)
        yield CounterMetricFamily("fla_generated_tokens", "New tokens", stats.generated_tokens)
        yield CounterMetricFamily("fla_preemptions", "Replies that gave up their pages", stats.preemptions)
        yield CounterMetricFamily("fla_step_seconds", "Time spent in the engine's steps", stats.seconds)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        self.requests = Counter("fla_requests", "Generation requests that have ended", ["status"], registry=registry)
        self.pending = Gauge("fla_pending", "Replies that count towards `max_pending`", registry=registry)
        self.first_token = Histogram(
            "fla_first_token_seconds", "To the first token", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram("fla_request_seconds", "To the last token", buckets=_SECONDS, registry=registry)
