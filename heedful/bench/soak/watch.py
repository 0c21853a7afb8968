"""What is read off the server while the clients run, and after they have gone."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx
from prometheus_client.parser import text_string_to_metric_families

MEMORY = {"process_resident_memory_bytes": "host", "heedful:gpu_memory_allocated_bytes": "GPU"}
LEFTOVERS = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
HEALTH_EVERY = 0.02  # seconds
MEMORY_READINGS = 100
SETTLE = 5.0  # seconds that the server gets to notice the last hang-ups


@dataclass
class Readings:
    health: list[float] = field(default_factory=list)  # seconds for each answer
    unhealthy: int = 0
    memory: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # bytes, under full load


def watch(client: httpx.Client, seconds: float, finished: Callable[[], bool]) -> Readings:
    """Time /health until the clients have finished, and read the memory during their `seconds`."""
    readings, start, taken = Readings(), time.monotonic(), 0
    while not finished():
        asked = time.monotonic()
        readings.unhealthy += client.get("/health", timeout=60).status_code != 200
        readings.health.append(time.monotonic() - asked)
        if taken * seconds / MEMORY_READINGS <= asked - start <= seconds:
            taken, values = taken + 1, scrape(client)
            for name in MEMORY.keys() & values.keys():
                readings.memory[MEMORY[name]].append(values[name])
        time.sleep(HEALTH_EVERY)
    return readings


def settled(client: httpx.Client) -> dict[str, float]:
    """The metrics once the server is idle, or has had long enough."""
    deadline = time.monotonic() + SETTLE
    while True:
        values = scrape(client)
        if not any(values[name] for name in LEFTOVERS) or time.monotonic() > deadline:
            return values
        time.sleep(0.1)


def scrape(client: httpx.Client) -> dict[str, float]:
    """Each metric summed over its labels. Finished generations are counted under their reason."""
    values: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(client.get("/metrics", timeout=60).raise_for_status().text):
        for sample in family.samples:
            values[sample.labels.get("finished_reason", sample.name)] += sample.value
    return dict(values)
