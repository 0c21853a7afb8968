"""One server translates, classifies and generates at once. Work is held by events, so nothing here is timed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

import heedful
from heedful.model.bags.classifier import BagClassifier
from heedful.serve.app import create_app
from heedful.serve.batcher import Batcher
from heedful.serve.routes import libretranslate
from tests.drawing import draw, encoded
from tests.live import serving, wait_until
from tests.scripted_translator import Scripted, bracket
from tests.tiny import tiny_lm

REQUESTS = 8
DOCUMENTS = 33  # asyncio has 32 threads at most


@pytest.fixture
def go():
    return threading.Event()


@pytest.fixture
def translator():
    model = Scripted()
    model.weight = torch.nn.Parameter(torch.zeros(1))  # the server asks each model for its device
    return model


@pytest.fixture
def client(translator, go):
    app = create_app({"tiny": tiny_lm(), "translator": translator, "bags": heedful.load("bags")}, max_context=256)
    with serving(app) as url, httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
        yield client
        go.set()


def translate(client, text):
    return client.post("/translate", json={"q": text, "source": "en", "target": "fr"}).json()["translatedText"]


def classify(client, size):
    return client.post("/classify-bag", json={"images": [encoded(draw(3))] * size}).json()


def streamed(client):
    body = {"inputs": "The red lantern", "parameters": {"max_new_tokens": 20}, "stream": True}
    lines = client.post("/generate", json=body).raise_for_status().iter_lines()
    return [json.loads(line.removeprefix("data:"))["token"]["id"] for line in lines if line.startswith("data:")]


def test_requests_gather_into_batches_while_a_stream_runs_to_its_end(client, translator, go, monkeypatch):
    alone, queued, bag_batches = streamed(client), [], []
    run, encode = Batcher.run, BagClassifier.encode

    def held(self, digits):
        bag_batches.append(len(digits))
        assert go.wait(60)
        return encode(self, digits)

    monkeypatch.setattr(BagClassifier, "encode", held)
    monkeypatch.setattr(Batcher, "run", lambda *args: queued.append(1) or run(*args))
    translator.write = lambda sentence: go.wait(60) and bracket(sentence)
    with ThreadPoolExecutor(2 * REQUESTS) as pool:
        texts = [pool.submit(translate, client, f"Take {n}.") for n in range(REQUESTS)]
        bags = [pool.submit(classify, client, n + 1) for n in range(REQUESTS)]
        wait_until(lambda: len(queued) == 2 * REQUESTS and translator.batches and bag_batches)
        assert streamed(client) == alone != []
        assert not any(answer.done() for answer in texts + bags)
        go.set()
    assert [answer.result() for answer in texts] == [f"⟨Take {n}⟩." for n in range(REQUESTS)]
    assert [(bag.result()["label"], len(bag.result()["weights"])) for bag in bags] == [
        (3, n + 1) for n in range(REQUESTS)
    ]
    assert len(translator.batches) <= 2  # the one that was held, and all the rest
    assert len(bag_batches) <= 2


def test_documents_being_split_hold_up_neither_a_stream_nor_a_short_text(client, go, monkeypatch):
    alone, arrived = streamed(client), []
    document, task, read = "Go. " * 2000, libretranslate.Task, libretranslate._read

    def held(translators, texts, *options):
        assert texts != [document] or go.wait(60)
        return task(translators, ["Go."], *options)

    monkeypatch.setattr(libretranslate, "Task", held)
    monkeypatch.setattr(libretranslate, "_read", lambda *args: arrived.append(1) or read(*args))
    with ThreadPoolExecutor(DOCUMENTS) as pool:
        answers = [pool.submit(translate, client, document) for _ in range(DOCUMENTS)]
        wait_until(lambda: len(arrived) == DOCUMENTS)
        assert streamed(client) == alone != []
        assert translate(client, "Go.") == "⟨Go⟩."
        assert not any(answer.done() for answer in answers)
        go.set()
    assert {answer.result() for answer in answers} == {"⟨Go⟩."}
