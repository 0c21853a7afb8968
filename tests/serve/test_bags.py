import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from fastapi.testclient import TestClient
from PIL import Image

import heedful
from heedful.model.bags.classifier import BagClassifier
from heedful.serve.app import create_app
from heedful.serve.batcher import Batcher
from heedful.serve.routes import bags
from tests.drawing import STROKES, draw, encoded, saved
from tests.live import wait_until

THREE = encoded(draw(3))


@pytest.fixture(scope="module")
def model():
    return heedful.load("bags")


def client_of(models):
    return TestClient(create_app(models))


@pytest.fixture
def client(model):
    with client_of({"bags": model}) as client:
        yield client


def post(client, **body):
    return client.post("/classify-bag", content=json.dumps(body), headers={"Content-Type": "application/json"})


def test_the_answer_is_pythons(client, model):
    images = [draw(2), draw(7), draw(0)]
    answer = post(client, images=[encoded(image) for image in images], model=None).json()
    assert answer["label"] == 7
    assert answer == {name: pytest.approx(value) for name, value in asdict(model.classify(images)).items()}


def test_base64_is_read_in_its_usual_forms():
    file = saved(draw(3), "JPEG") + b"\xff\xff\xff\xff"
    file += b"\0" * ((1 - len(file)) % 3)  # so that the code ends in padding
    plain = base64.b64encode(file).decode()
    forms = [plain, f"data:image/jpeg;base64,{plain}", base64.encodebytes(file).decode()]
    assert bags.decode_images([*forms, base64.urlsafe_b64encode(file).decode().rstrip("=")]) == [file] * 4


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "images: Field required"),
        ({"images": []}, "at least 1"),
        ({"images": [THREE] * 257}, "at most 256"),
        ({"images": THREE}, "images: Input should be a valid list"),
        ({"images": [THREE, 7]}, "images.1"),
        ({"images": [THREE, "three.png"]}, "images.1: not base64"),
        ({"images": [THREE, "\ud800"]}, "images.1"),
        ({"images": [THREE, ""]}, "images.1: not an image"),
        ({"images": [THREE, THREE[:200]]}, "images.1: the image is damaged"),
        ({"images": [encoded(Image.new("L", (9, 9)))]}, "all are blank"),
        ({"images": [THREE], "top_k": 1}, "top_k"),
        ({"images": [THREE], "model": "other"}, "choose from bags"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_succeeds(client, body, message):
    response = post(client, **body)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert message in response.json()["error"]
    assert post(client, images=[THREE]).json()["label"] == 3


def test_a_server_without_a_bag_classifier_says_so():
    with client_of({}) as client:
        assert "no bag classifier" in post(client, images=[THREE]).json()["error"]


def test_concurrent_requests_share_a_batch_and_get_their_own_answers(model, monkeypatch):
    batches, queued = [], []
    classify, run = BagClassifier.classify_prepared, Batcher.run

    def held(self, prepared):
        batches.append(len(prepared))
        wait_until(lambda: len(queued) == len(STROKES))
        return classify(self, prepared)

    monkeypatch.setattr(BagClassifier, "classify_prepared", held)
    monkeypatch.setattr(Batcher, "run", lambda *args: queued.append(1) or run(*args))
    before = set(threading.enumerate())
    with client_of({"bags": model}) as client, ThreadPoolExecutor(len(STROKES)) as pool:
        answers = list(pool.map(lambda n: post(client, images=[encoded(draw(n))] * (n + 1)).json(), STROKES))
    assert [(answer["label"], len(answer["weights"])) for answer in answers] == [(n, n + 1) for n in STROKES]
    assert max(batches) >= 3
    assert "batcher" not in {thread.name for thread in set(threading.enumerate()) - before}


def test_a_slow_image_holds_up_no_other_request(client, monkeypatch):
    started, release, prepare = threading.Event(), threading.Event(), bags.prepare_digit

    def slow_if_wide(picture):
        if picture.width > 100:
            started.set()
            assert release.wait(30)
        return prepare(picture)

    monkeypatch.setattr(bags, "prepare_digit", slow_if_wide)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(post, client, images=[encoded(draw(7, canvas=(200, 100)))])
        assert started.wait(30)
        assert post(client, images=[THREE]).json()["label"] == 3
        release.set()
        assert slow.result().json()["label"] == 7
