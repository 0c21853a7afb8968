"""How maps share the store, the thread and the machine."""

import asyncio
import gc
import json
import socket
import time
import weakref
from urllib.parse import urlsplit

import httpx
import pytest
import torch

from heedful.model import replay
from heedful.serve.app import create_app
from heedful.serve.errors import OverloadedError
from heedful.serve.maps import pacer
from heedful.serve.maps.store import OVERHEAD, Store
from tests.definition import drain
from tests.live import serving, wait_until
from tests.tiny import tiny_lm

CPU = torch.device("cpu")


def counted(log, name, pieces=3, size=1000):
    for _ in range(pieces):
        log.append(name)
        yield
    return torch.zeros(size, dtype=torch.uint8)


def test_the_store_drops_the_least_recently_used():
    store, log = Store(2 * (1000 + OVERHEAD)), []
    for key in "abacab":
        drain(store.fetch(key, lambda key=key: counted(log, key, 1)))
        assert store.used <= store.budget
    assert log == list("abcb")
    assert len(drain(store.fetch("huge", lambda: counted(log, "huge", size=10**6)))) == 10**6
    drain(store.fetch("a", lambda: counted(log, "again")))
    assert "again" not in log


def test_jobs_share_work_that_outlives_the_first_of_them():
    store, log = Store(0), []
    first, second = (store.fetch("key", lambda: counted(log, "piece", 5)) for _ in range(2))
    next(first), next(second), first.close()
    assert len(drain(second)) == 1000
    assert len(log) == 5


def test_work_that_everybody_left_is_freed():
    work = counted([], "piece")
    freed, waiting = weakref.ref(work), Store(0).fetch("key", [work].pop)
    del work
    next(waiting), waiting.close(), gc.collect()
    assert freed() is None


def test_a_failure_reaches_every_job_and_is_not_kept():
    def failing():
        yield
        yield
        raise KeyError("lost")

    store = Store(10**6)
    jobs = [store.fetch("key", failing) for _ in range(2)]
    next(jobs[0]), next(jobs[1])
    for job in jobs:
        with pytest.raises(KeyError, match="lost"):
            drain(job)
    assert len(drain(store.fetch("key", lambda: counted([], "piece")))) == 1000


def sleeping(log, name, pieces):
    for _ in range(pieces):
        time.sleep(pacer.SLICE)
        log.append((name, time.monotonic()))
        yield
    return name


def test_a_map_gives_way_to_streams_and_still_ends():
    log = []
    assert asyncio.run(pacer.Pacer(lambda: True).run(sleeping(log, "map", 8), CPU)) == "map"
    assert log[-1][1] - log[-2][1] >= pacer.SLICE * pacer.REST


def test_a_short_map_overtakes_a_long_one_and_a_full_queue_refuses(monkeypatch):
    async def both():
        runner, log = pacer.Pacer(lambda: False), []
        long, short = (asyncio.create_task(runner.run(sleeping(log, n, n), CPU)) for n in (1000, 2))
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            await runner.run(sleeping(log, 1, 1), CPU)
        assert await short == 2 and not long.done()
        long.cancel()

    monkeypatch.setattr(pacer, "MAX_QUEUE", 2)
    asyncio.run(both())


def test_streams_run_beside_a_long_map_and_hanging_up_ends_it(monkeypatch):
    started, ended = [], []

    def endless(*_):
        started.append(True)
        try:
            yield from sleeping([], "replay", 10**6)
        finally:
            ended.append(True)

    monkeypatch.setattr(replay, "run_layer", endless)
    with serving(create_app({"tiny": tiny_lm()})) as url:
        body = json.dumps({"text": "The red lantern"})
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as line:
            head = "POST /attention-map HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            line.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            wait_until(lambda: started)
            assert httpx.post(
                f"{url}/generate", json={"inputs": "Snow", "parameters": {"max_new_tokens": 8}}
            ).is_success
            assert httpx.post(f"{url}/attention-map", json={"text": "Snow", "layers": [0]}).is_success
            assert not ended
        wait_until(lambda: ended)
