"""Prometheus metrics, with vLLM's names and meanings."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pypto_serving.core.config import EngineConfig
from pypto_serving.core.registration import Registration
from pypto_serving.core.request import TokenOutput
from pypto_serving.server.worker_client import WorkerClient
from pypto_serving.text.choice import Choice

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

# Name: the field of EngineStats, and the help text.
_GAUGES = {
    "num_requests_running": ("num_running", "Requests that get tokens from steps."),
    "num_requests_waiting": ("num_waiting", "Requests that are queued, preempted or being restored."),
    "kv_cache_usage_perc": ("kv_usage", "Share of KV pages held by live requests, from 0 to 1."),
}
_COUNTERS = {
    "num_preemptions": ("preemptions", "Times a running request gave up its pages."),
    "prefix_cache_queries": ("queried_tokens", "Prompt tokens looked up in the prefix cache."),
    "kv_swap_out_pages": ("swap_out_pages", "Pages of preempted requests copied to the host."),
    "kv_swap_in_pages": ("swap_in_pages", "Pages of preempted requests copied back."),
    "kv_restore_waits": ("restore_waits", "Times a restore had to wait for room."),
    "kv_restore_wait_seconds": ("restore_wait_seconds", "Time that restores waited for room."),
    "kv_restore_timeouts": ("restore_timeouts", "Restores given up, and recomputed, for taking too long."),
}


class Metrics(Collector):
    def __init__(
        self, prefix: str, model_name: str, config: EngineConfig, registration: Registration, worker: WorkerClient
    ) -> None:
        self._prefix = prefix.removesuffix(":") + ":"
        self._labels = {"model_name": model_name, "engine": "0"}
        self._worker = worker
        self._cache_config = {
            "block_size": str(registration.limits.block_size),
            "num_gpu_blocks": str(registration.num_kv_pages),
            "num_cpu_blocks": str(registration.num_host_pages),
            "enable_prefix_caching": str(config.enable_prefix_caching),
        }
        self._registry = CollectorRegistry()
        self._registry.register(self)

        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of requests that got a first token.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        ended = Counter(
            self._prefix + "request_success",
            "Requests that ended.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self.ended = {why: ended.labels(*self._labels.values(), why) for why in ("stop", "length", "abort", "error")}
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = self._histogram("inter_token_latency_seconds", "From one token to the next.")
        self.whole = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self.per_token = self._histogram("request_time_per_output_token_seconds", "A request's mean token gap.")
        self.queue = self._histogram("request_queue_time_seconds", "From arrival to the first step.")
        self.prefill = self._histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self.decode = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self.inference = self._histogram("request_inference_time_seconds", "From the first step to the last token.")
        self.prompt_length = self._histogram("request_prompt_tokens", "A request's prompt tokens.", _TOKENS)
        self.output_length = self._histogram("request_generation_tokens", "A request's new tokens.", _TOKENS)
        worker.on_step = self._histogram("iteration_tokens_total", "Tokens in a step.", _TOKENS).observe

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._worker.stats
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, help) in table.items():
                yield self._family(family, name, help, [({}, getattr(stats, field))])
        hits: list[tuple[dict[str, str], float]] = [({}, sum(stats.hit_tokens.values()))]
        yield self._family(CounterMetricFamily, "prefix_cache_hits", "Prompt tokens found, in any tier.", hits)
        by_tier = [({"tier": tier}, count) for tier, count in stats.hit_tokens.items()]
        yield self._family(CounterMetricFamily, "prefix_cache_tier_hits", "Prompt tokens found, by tier.", by_tier)
        yield self._family(GaugeMetricFamily, "cache_config_info", "The cache's settings.", [(self._cache_config, 1)])

    def _family(
        self,
        kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
        name: str,
        help: str,
        samples: Sequence[tuple[dict[str, str], float]],
    ) -> Metric:
        family = kind(self._prefix + name, help, labels=[*self._labels, *samples[0][0]])
        for labels, value in samples:
            family.add_metric([*self._labels.values(), *labels.values()], value)
        return family

    def _counter(self, name: str, help: str) -> Counter:
        return Counter(self._prefix + name, help, self._labels, registry=self._registry).labels(**self._labels)

    def _histogram(self, name: str, help: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        family = Histogram(self._prefix + name, help, self._labels, buckets=buckets, registry=self._registry)
        return family.labels(**self._labels)


class RequestTimer:
    """Reports one request to `metrics`, if there are any."""

    def __init__(self, metrics: Metrics | None, choice: Choice) -> None:
        self._metrics = metrics
        self._choice = choice
        self._arrived = self._scheduled = self._first = self._last = time.monotonic()

    def on_output(self, output: TokenOutput) -> None:
        if not (metrics := self._metrics) or not output.token_ids:
            return
        now = time.monotonic()
        if output.first:
            self._first, self._scheduled = now, min(self._arrived + output.first.queue_seconds, now)
            metrics.prompt_tokens.inc(len(self._choice.request.prompt_token_ids))
            metrics.first_token.observe(now - self._arrived)
        else:
            metrics.between_tokens.observe(now - self._last)
        metrics.generation_tokens.inc(len(output.token_ids))
        self._last = now

    def on_finish(self, reason: str) -> None:
        if not (metrics := self._metrics):
            return
        reason = "stop" if reason == "tool_calls" else reason
        metrics.ended[reason].inc()
        if reason in ("abort", "error"):
            return
        num_tokens = len(self._choice.token_ids)
        metrics.whole.observe(self._last - self._arrived)
        metrics.queue.observe(self._scheduled - self._arrived)
        metrics.prefill.observe(self._first - self._scheduled)
        metrics.decode.observe(self._last - self._first)
        metrics.inference.observe(self._last - self._scheduled)
        metrics.per_token.observe((self._last - self._first) / max(num_tokens - 1, 1))
        metrics.prompt_length.observe(len(self._choice.request.prompt_token_ids))
        metrics.output_length.observe(num_tokens)
