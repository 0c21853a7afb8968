"""Many streaming clients at once, in processes of their own so that they take no time from the server's."""

import http.client
import json
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

PROCESSES = 8


def tokens_per_second(port: int, bodies: Sequence[dict[str, Any]]) -> float:
    """A client for each request, all starting together. The time runs from the first request to the last token."""
    if len(bodies) == 1:
        start, end, count = _stream(port, bodies[0])
        return count / (end - start)
    shares = [share for first in range(PROCESSES) if (share := bodies[first::PROCESSES])]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as processes:
        ready = manager.Barrier(len(shares))
        futures = [processes.submit(_clients, port, share, ready) for share in shares]
        starts, ends, counts = zip(*(stream for future in futures for stream in future.result()), strict=True)
    return float(sum(counts) / (max(ends) - min(starts)))


def _clients(port: int, bodies: Sequence[dict[str, Any]], ready: Any) -> list[tuple[float, float, int]]:
    ready.wait(60)
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: _stream(port, body), bodies))


def _stream(port: int, body: dict[str, Any]) -> tuple[float, float, int]:
    connection, start = http.client.HTTPConnection("127.0.0.1", port), time.time()
    connection.request("POST", "/generate_stream", json.dumps(body), {"Content-Type": "application/json"})
    content, end = connection.getresponse().read(), time.time()
    connection.close()
    tokens = sum("token" in json.loads(line[6:]) for line in content.splitlines() if line.startswith(b"data: "))
    if tokens != body["parameters"]["max_new_tokens"]:
        raise ConnectionError(f"a stream ended after {tokens} tokens with {content[-200:]!r}")
    return start, end, tokens
