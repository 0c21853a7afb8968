import contextlib
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import httpx
import pytest
from libretranslatepy import LibreTranslateAPI

from heedful import loading
from heedful.serve.app import create_app
from tests.live import serving, wait_until
from tests.scripted_translator import Scripted, bracket

EN_FR = {"source": "en", "target": "fr"}


@contextlib.contextmanager
def connected(**models):
    with serving(create_app(models)) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def forward():
    return Scripted(lambda sentence: [bracket(sentence), bracket(sentence.upper()), bracket(sentence.lower())])


@pytest.fixture(scope="module")
def client(forward):
    back = Scripted(lambda sentence: "Back.", [("fr", "en")])
    with connected(
        forward=forward, back=back, wide=Scripted(lambda _: "Wide.", [("en", "fr"), ("en", "de")])
    ) as client:
        yield client


def translate(client, **fields):
    return client.post("/translate", json=EN_FR | fields).raise_for_status().json()


def test_libretranslatepy(client):
    api = LibreTranslateAPI(str(client.base_url), api_key="ignored")
    assert api.translate("Dear Sam,\n\n  Your %s is here 🎁\n", "en", "fr") == "⟨Dear Sam⟩,\n\n  ⟨Your %s is here⟩ 🎁\n"
    assert api.translate("Il fait beau.", "auto", "en") == "Back."
    assert api.languages() == [
        {"code": "en", "name": "English", "targets": ["fr", "de"]},
        {"code": "fr", "name": "French", "targets": ["en"]},
        {"code": "de", "name": "German", "targets": []},
    ]
    assert api.detect("Où est la gare ?") == [{"language": "fr", "confidence": pytest.approx(95, abs=5)}]
    with pytest.raises(HTTPError, match="400"):
        api.translate("Hello", "en", "es")


FIELDS = EN_FR | {"q": "Été & more.", "alternatives": "1"}


@pytest.mark.parametrize(
    "sent",
    [
        {"json": FIELDS | {"format": None, "beam_size": None, "unknown": 1}},
        {"data": FIELDS | {"format": "", "api_key": ""}},
        {"params": FIELDS},
        {"files": {name: (None, value) for name, value in FIELDS.items()}},
        {"files": {"q": ("q.txt", FIELDS["q"].encode("utf-8-sig"))}, "params": FIELDS | {"q": ""}},
        {"content": json.dumps(FIELDS), "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": "q=Été+%26 more.&source=en&target=fr&alternatives=1"},
    ],
)
def test_every_way_to_send_the_fields(client, sent):
    response = client.post("/translate", **sent)
    assert response.json() == {"translatedText": "⟨Été & more⟩.", "alternatives": ["⟨ÉTÉ & MORE⟩."]}
    assert "access-control-allow-origin" not in response.headers


def test_a_list_is_answered_item_by_item(client):
    answer = translate(client, q=["Where is it?", "", "Il fait beau."], source="auto", alternatives=2)
    assert answer["translatedText"] == ["⟨Where is it⟩?", "", "Il fait beau."]
    assert [found["language"] for found in answer["detectedLanguage"]] == ["en", "en", "fr"]
    assert answer["alternatives"] == [["⟨WHERE IS IT⟩?", "⟨where is it⟩?"], [], []]


def test_html_has_no_alternatives(client):
    answer = translate(client, q="<p>Go\nhome.</p>", format="html", alternatives=2)
    assert answer == {"translatedText": "<p>⟨Go\nhome⟩.</p>", "alternatives": []}


def test_the_first_model_with_the_pair_answers_unless_one_is_named(client, forward):
    assert (
        translate(client, q="Go.", target="DE")
        == translate(client, q="Go.", model="wide")
        == {"translatedText": "Wide."}
    )
    assert translate(client, q="Go.", beam_size=7) == {"translatedText": "⟨Go⟩."}
    assert forward.beam_sizes[-1] == 7


def test_attention_gives_each_token_its_top_positions(client, forward):
    forward.aligned.clear()
    translate(client, q="Go home. Stop.")
    assert forward.aligned == []
    first, second = translate(client, q="Go home. Stop.", attention=2)["attention"]
    assert first["source_tokens"] == ["Go", " home", ".", "</s>"]
    assert first["target_tokens"] == ["⟨", "Go", " home", "⟩", ".", "</s>"]
    assert [top["positions"] for top in first["attention"]] == [[0, 1], [0, 1], [1, 0], [0, 1], [2, 0], [3, 0]]
    assert first["attention"][2]["weights"] == pytest.approx([0.999, 0.0003], abs=1e-4)
    (whole,), nothing = translate(client, q=["Stop.", "12"], attention=64)["attention"]
    assert (whole["source_tokens"], nothing) == (second["source_tokens"], [])
    assert [sum(top["weights"]) for top in whole["attention"]] == pytest.approx([1] * 5, abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": None}, "q: Field required"),
        ({"q": ""}, "q: Field required"),
        ({"q": []}, "q: expected a text"),
        ({"q": ["a", 1]}, "q: expected a text"),
        ({"q": "a\ud800"}, "not valid Unicode"),
        ({"q": "a" * 200_001}, "200,001 characters, and the limit is 200,000"),
        ({"q": [""] * 2001}, "the limit is 2,000"),
        ({"q": "a" * 2**22}, "body: the limit"),
        ({"target": None}, "target: Field required"),
        ({"target": "auto"}, "target: 'auto' is not supported"),
        ({"target": "\ud800"}, "target"),
        ({"source": "de"}, "German cannot be translated into French"),
        ({"format": "pdf"}, "format"),
        ({"alternatives": "many"}, "alternatives"),
        ({"alternatives": 10**30}, "alternatives"),
        ({"beam_size": 0}, "beam_size"),
        ({"beam_size": float("nan")}, "beam_size"),
        ({"attention": 65}, "attention"),
        ({"model": "other"}, "choose from forward, back, wide"),
    ],
)
def test_a_bad_field_is_named(client, fields, message):
    response = client.post("/translate", content=json.dumps(EN_FR | {"q": "Go."} | fields))
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert message in response.json()["error"]


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("application/json", b'{"q": '),
        ("application/json", b"[]"),
        ("application/json", b"[" * 100_000),
        ("application/json", b'{"q": "\xe9"}'),
        ("application/x-www-form-urlencoded", b"q=%E9t%E9&source=en&target=fr"),
        ("application/x-www-form-urlencoded", b"q=a&q=b&source=en&target=fr"),
        ("multipart/form-data", b"q=a"),
        ("multipart/form-data; boundary=x", b"no parts"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("path", ["/translate", "/detect"])
def test_a_bad_body_gets_a_400(client, path, kind, content):
    response = client.post(path, content=content, headers={"content-type": kind})
    assert (response.status_code, list(response.json())) == (400, ["error"])


def test_the_fields_are_in_the_schema(client):
    assert "beam_size" in str(client.get("/openapi.json").json()["paths"]["/translate"])


def test_a_server_without_a_translator_says_so():
    with connected() as client:
        assert client.get("/languages").json() == []
        assert client.post("/detect", json={"q": "Wo ist der Bahnhof?"}).json()[0]["language"] == "de"
        assert "has no translator" in client.post("/translate", json=EN_FR | {"q": "Go."}).json()["error"]


def test_concurrent_requests_share_batches_and_the_server_answers_meanwhile():
    go = threading.Event()
    model = Scripted(lambda sentence: go.wait(30) and bracket(sentence))
    with connected(model=model) as client, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(translate, client, q=f"Take {n}.") for n in range(8)]
        wait_until(lambda: model.batches)
        for _ in range(20):
            assert client.get("/languages").status_code == 200
        go.set()
        assert [answer.result()["translatedText"] for answer in answers] == [f"⟨Take {n}⟩." for n in range(8)]
    assert len(model.batches) < 8


def test_hanging_up_stops_the_work():
    model = Scripted(lambda sentence: time.sleep(0.001) or bracket(sentence))
    body = json.dumps(EN_FR | {"q": " ".join(f"Take {n}." for n in range(10_000))}).encode()
    with connected(model=model) as client:
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(
                b"POST /translate HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            wait_until(lambda: model.batches)
        wait_until(lambda: translate(client, q="Go.") and model.batches[-1] == ["Go."])
    assert len(model.read) < 5000


def test_the_shipped_translators():
    with connected(**{name: loading.load(name) for name in loading.shipped("translator")}) as client:
        api = LibreTranslateAPI(str(client.base_url))
        letter = api.translate("Dear Sam,\n\n  Your %s is here 🎁\n", "en", "fr")
        assert re.fullmatch(r"\w+,? Sam,\n\n  (Ton|Ta|Votre) %s est (ici|là) 🎁\n", letter)
        assert api.translate("« Où est la gare ? »", "auto", "en").startswith("“Where")
        page = translate(client, q="<p>I bought a <b>red</b>\ncar.</p>", format="html")["translatedText"]
        assert page.split() == ["<p>J'ai", "acheté", "une", "voiture", "<b>rouge</b>.</p>"]
        texts = ["Come in.", " and ".join(["the old man walked to the river"] * 8) + "."]
        assert translate(client, q=texts)["translatedText"] == [api.translate(text, "en", "fr") for text in texts]
