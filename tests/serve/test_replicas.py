"""`heedful serve --replicas 2`, as a process. The first tests share one cluster, until one stops it."""

import asyncio
import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import heedful
from heedful.cli import main
from heedful.serve.app import create_app
from tests.live import wait_until
from tests.tiny import tiny_lm

pytest.importorskip("ray")

KEY = "open-sesame"
DRAIN = 2  # seconds
PROMPT = "The owls hunt"


class Cluster:
    def __init__(self, folder, process, client):
        self.folder, self.process, self.client = folder, process, client

    def processes(self, title=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * (title in " ".join(child.cmdline()))
        return found

    def by_replica(self, name):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return {s.labels["replica"]: s.value for family in families for s in family.samples if s.name == name}

    def stream(self, tokens):
        return self.client.stream("POST", "/generate_stream", json=request(tokens))


def request(tokens):
    return {"inputs": PROMPT, "parameters": {"max_new_tokens": tokens, "ignore_eos": True}}


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: "))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    tiny_lm().save(folder / "lm")
    options = f"--replicas=2 --port=0 --device=cpu --model=lm={folder / 'lm'} --model=en-fr --cache-gib=0.25"
    command = [sys.executable, "-m", "heedful", "serve", *options.split(), f"--drain-seconds={DRAIN}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HEEDFUL_API_KEY": KEY}) as process,
    ):
        try:
            wait_until(lambda: "Serving " in (folder / "log").read_text() or process.poll() is not None, seconds=300)
            assert process.poll() is None, (folder / "log").read_text()
            url = (folder / "log").read_text().partition("Serving 2 replicas at ")[2].split()[0]
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
                yield Cluster(folder, process, client)
        finally:
            process.terminate()


def test_routes_and_streams_are_those_of_one_server(cluster):
    with heedful.Engine(heedful.load(cluster.folder / "lm"), cache_gib=0.01) as engine:
        expected = engine.generate(PROMPT, max_new_tokens=12, ignore_eos=True).text
    post = cluster.client.post
    assert post("/generate", json=request(12)).json()["generated_text"] == expected
    with cluster.stream(12) as response:
        assert "".join(event["token"]["text"] for event in events(response.iter_lines())) == expected
    body = {"model": "lm", "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    assert post("/v1/completions", json=body).json()["choices"][0]["text"] == expected
    assert "voiture" in post("/translate", data={"q": "A red car.", "source": "en", "target": "fr"}).text
    assert post("/attention-map", json={"text": PROMPT, "layers": [0], "format": "npy"}).content[1:6] == b"NUMPY"
    assert cluster.client.get("/static/main.js").status_code == 200


def test_the_guards_hold(cluster):
    post, stranger = cluster.client.post, {"Authorization": "Bearer wrong"}
    assert post("/generate", json=request(1), headers=stranger).status_code == 401
    assert cluster.client.get("/metrics", headers=stranger).status_code == 401
    assert cluster.client.get("/health", headers=stranger).status_code == 200
    assert post("/generate", json=request(1), headers={"Origin": "https://elsewhere.example"}).status_code == 403
    assert post("/generate", json=request(-1)).json()["error_type"] == "validation"


def test_ray_stays_on_loopback(cluster):
    """Also, the server that would query the clouds' metadata addresses is not running."""
    hosts = set()
    for process in [psutil.Process(cluster.process.pid), *cluster.processes()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts
    assert cluster.processes("gcs_server")
    assert not cluster.processes("dashboard/dashboard.py")


def test_hanging_up_stops_the_work(cluster):
    with cluster.stream(20_000) as response:
        next(lines := events(response.iter_lines()))
        assert sorted(cluster.by_replica("vllm:num_requests_running").values()) == [0, 1]
        del lines
    wait_until(lambda: sum(cluster.by_replica("vllm:num_requests_running").values()) == 0)
    assert sum(cluster.by_replica("vllm:generation_tokens_total").values()) < 20_000


def test_killing_a_replica_under_load_fails_only_its_streams_and_it_is_replaced(cluster):
    killed = threading.Event()

    def read_on(_):
        """Whether the stream outlived the kill by a good stretch. One that ends without an error fails the test."""
        with contextlib.suppress(httpx.TransportError), cluster.stream(20_000) as response:
            since = 0
            for event in events(response.iter_lines()):
                since += killed.is_set() and "token" in event
                if since == 300:
                    return True
            pytest.fail("a stream was cut and looked whole")
        return False

    with ThreadPoolExecutor(8) as threads:
        try:
            survived = threads.map(read_on, range(8))
            wait_until(lambda: sum(cluster.by_replica("vllm:num_requests_running").values()) == 8)
            before = cluster.by_replica("vllm:num_requests_running")
            cluster.processes("ServeReplica")[0].kill()
            wait_until(lambda: len(cluster.by_replica("vllm:num_requests_running")) == 1)
        finally:
            killed.set()
        (survivor,) = cluster.by_replica("vllm:num_requests_running").keys() & before.keys()
        assert sum(survived) == before[survivor] < 8
    assert [cluster.client.post("/generate", json=request(2)).status_code for _ in range(8)] == [200] * 8
    wait_until(lambda: len(cluster.by_replica("vllm:num_requests_running")) == 2, seconds=120)


def test_sigterm_lets_a_stream_run_to_the_limit_and_leaves_no_process(cluster):
    children = cluster.processes()
    with cluster.stream(20_000) as response:
        next(stream := events(response.iter_lines()))
        start = time.monotonic()
        cluster.process.send_signal(signal.SIGTERM)
        assert [*stream][-1]["error_type"] == "incomplete_generation"
        assert time.monotonic() - start > DRAIN
    assert cluster.process.wait(60) == 0
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert PROMPT not in (cluster.folder / "log").read_text()


def test_a_replica_whose_engine_has_died_fails_rays_health_check(monkeypatch):
    from heedful.serve.replicas import deployment

    monkeypatch.setattr(deployment, "confine_replica", lambda: None)
    app = create_app({"lm": tiny_lm()}, max_context=64, cache_gib=0.01)
    replica = deployment.Replica(lambda: app)
    asyncio.run(replica.check_health())
    app.state.engines["lm"].close()
    with pytest.raises(RuntimeError, match="has died"):
        asyncio.run(replica.check_health())


def test_a_model_that_does_not_load_gets_one_line():
    command = [sys.executable, "-m", "heedful", "serve", "--replicas=2", "--port=0", "--model=./nothing"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith("heedful: ./nothing is neither a folder")
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--replicas=0", "at least 1"),
        ("--ray-address=auto", "--ray-address needs --replicas"),
        ("--replicas=2 --device=cuda:1", "cpu or cuda"),
        ("--replicas=2 --replica-gpus=nan", "between 0.01 and 1"),
        ("--replicas=2 --replica-gpus=0.5", "need --cache-gib"),
    ],
)
def test_options_that_make_no_sense_get_one_line(options, message, capsys):
    assert main(["serve", "--port=0", *options.split()]) == 1
    assert message in capsys.readouterr().err
