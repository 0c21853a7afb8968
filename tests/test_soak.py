"""The soak passes a sound server, and each of its checks catches the fault that it is there for."""

import asyncio
import json
import re
import time
from dataclasses import replace
from unittest import mock

import httpx
import pytest

import heedful
from heedful.bench.soak import run, watch
from heedful.bench.soak.cases import make_cases
from heedful.bench.soak.clients import ask
from heedful.bench.soak.judge import Judge
from heedful.cli import main
from heedful.loading import shipped
from heedful.serve.app import create_app
from tests.live import serving

with mock.patch.multiple("heedful.bench.soak.cases", LONGEST=3, NEW_TOKENS=[16]):
    CASES = make_cases(1)


class Faults:
    """Passes each whole answer through `spoil(path, status, body)`, if there is one."""

    def __init__(self, app):
        self.app, self.spoil = app, None

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or not (spoil := self.spoil):
            return await self.app(scope, receive, send)
        messages = []

        async def keep(message):
            messages.append(message)

        await self.app(scope, receive, keep)
        if messages:
            content = b"".join(message["body"] for message in messages[1:])
            status, content = await asyncio.to_thread(spoil, scope["path"], messages[0]["status"], content)
            await send({"type": "http.response.start", "status": status})
            await send({"type": "http.response.body", "body": content})
        return None


@pytest.fixture(scope="module")
def server():
    faults = Faults(create_app({name: heedful.load(name) for name in shipped()}, max_context=1024, cache_gib=0.2))
    with serving(faults) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client, faults


@pytest.fixture
def client(server):
    yield server[0]
    server[1].spoil = None


def missed(figures):
    return {figure.name for figure in figures if not figure.met}


def test_a_sound_server_answers_every_kind_of_case_as_it_did_alone(client):
    figures = run.soak(client, CASES, clients=12, seconds=2)
    by_the_clock = "/health at p99", "Memory", "Growth", "Generations stopped"
    assert not [figure for figure in figures if not figure.met and not figure.name.startswith(by_the_clock)]


def test_a_faulty_server_misses_each_target(client, server, monkeypatch):
    def spoil(path, status, content):
        if path == "/metrics":
            spoil.memory *= 1.1
            faked = {"process_resident_memory_bytes": spoil.memory, "vllm:kv_cache_usage_perc": 0.01}
            faked |= {"vllm:num_requests_running": 1, "vllm:num_requests_waiting": 0, "vllm:num_preemptions_total": 0}
            faked |= {"vllm:generation_tokens_total": 0, 'vllm:request_success_total{finished_reason="abort"}': 0}
            return 200, "".join(f"{name} {value}\n" for name, value in faked.items()).encode()
        if path == "/health" and spoil.memory < 1.5:
            time.sleep(0.11)
            return 503, content
        return {
            "/classify-bag": (500, content),
            "/translate": (429, content),
            "/generate_stream": (200, content[: content.rfind(b"data: ")]),
            "/generate": (200, re.sub(rb'text":"', b'text":" of', content, count=2)),
        }.get(path, (status, content))

    def watch_spoiled(*args):  # once the answers have been taken alone
        server[1].spoil, spoil.memory = spoil, 1
        return watch.watch(*args)

    monkeypatch.setattr(run, "watch", watch_spoiled)
    monkeypatch.setattr(watch, "SETTLE", 0)
    routes = "/classify-bag", "/translate", "/generate_stream", "/generate"
    cases = [next(case for case in CASES if case.route == route) for route in routes]
    assert missed(run.soak(client, cases, clients=40, seconds=2)) - {"Memory readings"} == {
        "5xx",
        "Other refusals",
        "Cut or lost answers",
        "Wrong answers",
        "Texts that differ from alone, %",
        "Generations stopped by a hang-up",
        "Requests left at the end",
        "Pages neither free nor reusable, %",
        "/health not 200",
        "/health at p99, ms",
        "Growth from the second quarter, host, %",
    }


def answer(client, case):
    return ask(client.base_url.port, case).content


def test_a_text_may_differ_only_by_tokens_that_its_request_could_have_chosen(client):
    judge, case = Judge(client), next(case for case in CASES if case.top_k > 1 and case.prompt == "inputs")
    alone = answer(client, case)
    reseeded = answer(client, replace(case, body=case.body | {"parameters": case.body["parameters"] | {"seed": 1}}))
    assert reseeded != alone
    assert judge.accepts(case, reseeded, alone)
    judge.nats = 0.5  # as in bfloat16
    assert not judge.accepts(replace(case, top_k=1), reseeded, alone)
    assert not judge.accepts(case, answer(client, replace(case, body=case.body | {"inputs": "Dear Sir"})), alone)


@pytest.mark.parametrize("case", [case for case in CASES if not case.prompt], ids=lambda case: case.route)
def test_other_answers_must_be_the_same(client, case):
    judge, alone = Judge(client), answer(client, replace(case, body=case.body | case.alone))
    got = json.loads(answer(client, case))
    assert judge.accepts(case, json.dumps(got).encode(), alone)
    field = "translatedText" if case.route == "/translate" else "weights"
    changed = json.loads(re.sub(r'(?<=[ \["])(\d\.\d+|[A-Z])', "7", json.dumps(got[field]), count=1))
    assert not judge.accepts(case, json.dumps(got | {field: changed}).encode(), alone)
    assert not judge.accepts(case, alone[:-1], alone)


def test_a_miss_ends_the_command_with_an_error(client, monkeypatch, capsys):
    monkeypatch.setattr("heedful.bench.server.running_server", lambda _: httpx.Client(base_url=client.base_url))
    monkeypatch.setattr(run, "soak", lambda *_: [run.Figure("Answers", 9, least=1), run.Figure("5xx", 2, most=0)])
    with pytest.raises(SystemExit, match=r"missed: 5xx$"):
        main(["bench", "soak"])
    assert re.search(r"Answers +9 +at least 1 +ok\n5xx +2 +at most 0 +MISSED", capsys.readouterr().out)
