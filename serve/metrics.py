"""What Prometheus reads, under the names that vLLM's dashboards and autoscalers use."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from prometheus_client import Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from heedful.serve.engine.engine import Engine
from heedful.serve.engine.results import Outcome, Timing

SECONDS = [step / 10**places for places in range(4, -2, -1) for step in (1, 2.5, 5)] + [100, 250, 500, 1000]
TOKENS = [step * 10**places for places in range(7) for step in (1, 2, 5)]
OUTCOMES = get_args(Outcome)

GAUGES = {  # name: (the field of an engine's Stats, help)
    "vllm:num_requests_running": ("running", "Requests in the running batch."),
    "vllm:num_requests_waiting": ("waiting", "Requests that wait for room."),
    "vllm:kv_cache_usage_perc": ("cache_usage", "The share of the cache that running requests hold, from 0 to 1."),
    "heedful:cache_pages": ("pages", "Pages in the cache."),
    "heedful:cache_pages_free": ("free_pages", "Pages that hold nothing."),
    "heedful:cache_pages_reusable": ("reusable_pages", "Pages that hold only earlier prompts."),
}
COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens, reused ones included."),
    "vllm:generation_tokens": ("tokens_written", "Tokens written."),
    "vllm:prefix_cache_queries": ("prefix_queries", "Prompt tokens looked up among earlier prompts."),
    "vllm:prefix_cache_hits": ("prefix_hits", "Prompt tokens found there."),
    "vllm:num_preemptions": ("preemptions", "Times that a request had to give up its cache."),
    "heedful:keys_evicted": ("keys_evicted", "Dead selective keys freed, counted in each layer."),
}
HISTOGRAMS = {  # name: (the field of an ended request's Timing, bounds, help)
    "vllm:time_to_first_token_seconds": ("first_token", SECONDS, "From arrival to the first token."),
    "vllm:inter_token_latency_seconds": ("gaps", SECONDS, "From each token to the next."),
    "vllm:request_time_per_output_token_seconds": ("mean_gap", SECONDS, "A request's mean time between tokens."),
    "vllm:e2e_request_latency_seconds": ("total", SECONDS, "From arrival to the end."),
    "vllm:request_queue_time_seconds": ("queued", SECONDS, "Waiting for room."),
    "vllm:request_prefill_time_seconds": ("prefill", SECONDS, "Reading the prompt."),
    "vllm:request_decode_time_seconds": ("decode", SECONDS, "From the first token to the last."),
    "vllm:request_prompt_tokens": ("prompt_tokens", TOKENS, "Tokens in a request's prompt."),
    "vllm:request_generation_tokens": ("new_tokens", TOKENS, "Tokens in a request's output."),
}


@dataclass
class Scraped(Collector):
    """Metrics that have been read, in the form that prometheus-client writes out."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    """Gauges and counters are read from the engines at each scrape, so that none can go stale."""

    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines, self._ended = engines, {name: _Ended() for name in engines}
        for name, engine in engines.items():
            engine.watch(self._ended[name].add)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        route = ["method", "route"]
        self._answers = Counter("heedful:http_requests", "Requests answered.", [*route, "status"], registry=None)
        self._latency = Histogram(
            "heedful:http_request_duration_seconds", "To an answer's last byte.", route, buckets=SECONDS, registry=None
        )
        self._process = ProcessCollector(registry=None)

    def answered(self, method: str, route: str, status: int, seconds: float) -> None:
        self._answers.labels(method, route, status).inc()
        self._latency.labels(method, route).observe(seconds)

    async def scrape(self) -> list[Metric]:
        others = (family for part in (self._answers, self._latency, self._process) for family in part.collect())
        return [*self._of_engines(), *self._of_requests(), *self._of_gpus(), *others]

    def _of_engines(self) -> Iterator[Metric]:
        stats = {model: engine.stats for model, engine in self._engines.items()}
        for kind, table in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for name, (field, meaning) in table.items():
                family = kind(name, meaning, labels=["model_name"])
                for model in stats:
                    family.add_metric([model], getattr(stats[model], field))
                yield family

    def _of_gpus(self) -> Iterator[Metric]:
        devices = {engine.model.device for engine in self._engines.values() if engine.model.device.type == "cuda"}
        for kind, read in ("allocated", torch.cuda.memory_allocated), ("reserved", torch.cuda.memory_reserved):
            family = GaugeMetricFamily(f"heedful:gpu_memory_{kind}_bytes", f"As {kind} by PyTorch.", labels=["device"])
            for device in devices:
                family.add_metric([str(device)], read(device))
            yield family

    def _of_requests(self) -> Iterator[Metric]:
        outcomes = CounterMetricFamily(
            "vllm:request_success", "Ended requests.", labels=["model_name", "finished_reason"]
        )
        for model, ended in self._ended.items():
            for outcome, count in ended.outcomes.items():
                outcomes.add_metric([model, outcome], count)
        yield outcomes
        for name, (_, _, meaning) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(name, meaning, labels=["model_name"])
            for model, ended in self._ended.items():
                histogram.add_metric([model], *ended.histogram(name))
            yield histogram


class _Ended:
    """One engine's ended requests. Each token is a sample, too many for prometheus-client's one at a time."""

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self._bounds = {name: np.array([*bounds, np.inf]) for name, (_, bounds, _) in HISTOGRAMS.items()}
        self._counts = {name: np.zeros(len(bounds), np.int64) for name, bounds in self._bounds.items()}
        self._sums = dict.fromkeys(HISTOGRAMS, 0.0)
        self._lock = threading.Lock()

    def add(self, timing: Timing) -> None:
        with self._lock:
            self.outcomes[timing.outcome] += 1
            for name, (field, _, _) in HISTOGRAMS.items():
                if (found := _samples(timing, field)) is not None:
                    samples, bounds = np.atleast_1d(found), self._bounds[name]
                    self._counts[name] += np.bincount(bounds.searchsorted(samples), minlength=len(bounds))
                    self._sums[name] += float(samples.sum())

    def histogram(self, name: str) -> tuple[list[tuple[str, float]], float]:
        """The cumulative count at each bound, and the sum."""
        with self._lock:
            counts = self._counts[name].cumsum().tolist()
            return [*zip(map(floatToGoString, self._bounds[name]), counts, strict=True)], self._sums[name]


def _samples(timing: Timing, field: str) -> float | Sequence[float] | None:
    if field == "mean_gap":
        return timing.decode / len(timing.gaps) if len(timing.gaps) else None
    found: float | Sequence[float] | None = getattr(timing, field)
    return found
