"""POST /attention-map, through the application."""

import base64
import copy
import io
import json
import warnings

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import heedful
from heedful.kernels.maps.grid import Grid
from heedful.model import replay
from heedful.serve.app import create_app
from tests.definition import VIEWS, defined, pooled
from tests.tiny import TEXT, tiny_lm

LONG = " ".join(TEXT * 9)  # over 400 tokens


@pytest.fixture(scope="module")
def models():
    return {
        "mixed": tiny_lm("selective", "dilution", "softmax", "selective", layers=4, kv_heads=2),
        "rope": tiny_lm("softmax", "selective", "dilution", positions="rope", qk_norm=False, key_shift=False),
        "broken": broken(tiny_lm()),
        "en-fr": heedful.load("en-fr"),
        "bags": heedful.load("bags"),
    }


def broken(model):
    model.blocks[1].attention.qkv.weight[0, 0] = torch.nan
    return model


@pytest.fixture(scope="module")
def client(models):
    with pytest.MonkeyPatch.context() as patch, TestClient(create_app(models, max_context=2000)) as client:
        patch.setitem(replay.PIECES, "cpu", (32, 96, 2**12))  # so that a replay takes many pieces
        yield client


def ask(client, **body):
    answer = client.post("/attention-map", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json() if body.get("format", "json") == "json" else answer


def truth(model, ids, view):
    """[layers, heads, length, length], from one pass of the model in float64, with no cache."""
    sights = []
    copy.deepcopy(model).double().features(torch.tensor([ids]), observer=sights.append)
    return torch.stack([defined(sight.operator, sight.q[0], sight.k[0], view) for sight in sights])


def assert_close(values, expected, rtol=0.0):
    torch.testing.assert_close(torch.tensor(values, dtype=torch.float64), expected.double(), atol=1e-4, rtol=rtol)


@pytest.mark.parametrize("name", ["mixed", "rope"])
@pytest.mark.parametrize("view", VIEWS)
def test_maps_match_the_float64_definition(client, models, name, view):
    ids, field = models[name].encode(LONG), "history" if view == "history" else "weights"
    whole, length = truth(models[name], ids, view), len(ids)
    for queries, keys, size in ((0, length), (0, length), 37), ((300, 320), (280, 330), 50), ((5, 400), (90, 99), 8):
        asked = {"queries": queries, "keys": keys, "max_size": size, "layers": [2, 0, 1], "heads": [3, 1]}
        found = ask(client, model=name, text=LONG, view=view, **asked)
        assert (found["queries"], found["keys"]) == (list(queries), list(keys))
        assert (found["layers"], found["heads"]) == ([2, 0, 1], [3, 1])
        assert found["query_length"] == found["key_length"] == length
        assert found["key_tokens"] == [models[name].tokenizer.label(token) for token in ids[slice(*keys)]]
        assert (
            size * (found["pooling"] - 1) < max(queries[1] - queries[0], keys[1] - keys[0]) <= size * found["pooling"]
        )
        expected = pooled(whole[[2, 0, 1]][:, [3, 1]], Grid(range(*queries), range(*keys), found["pooling"]), view)
        assert_close(found[field], expected, 1e-5 * (view == "history"))
        assert ("weights" in found) != ("history" in found)


def test_pooled_rows_sum_to_one(client):
    weights = np.array(ask(client, text=LONG, max_size=31)["weights"])
    assert weights.shape == (4, 4, 31, 31)
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)


def test_died_at_is_where_the_history_passes_the_eviction_bound(client, models):
    model, ids = models["mixed"], models["mixed"].encode(LONG)
    found = ask(client, text=LONG, view="history", max_size=1, queries=[0, 9], keys=[0, 400], tokens=False)
    bounds, history = model.eviction_bounds(len(ids)), truth(model, ids, "history")[:, 0, :, :400]
    assert found["eviction_bounds"] == [bounds[0], None, None, bounds[3]]
    for died_at, f, bound in zip(found["died_at"], history, bounds, strict=True):
        assert died_at == [int(over.int().argmax()) if over.any() else None for over in (f > bound).T]
    assert sum(position is not None for position in found["died_at"][3]) > 100
    assert "query_tokens" not in found and "key_tokens" not in found


def test_generated_tokens_are_the_engines_and_have_rows(client, models):
    model, found = models["mixed"], ask(client, text="The red lantern", max_new_tokens=5)
    written = heedful.Engine(model).generate("The red lantern", max_new_tokens=5)
    assert (found["generated_text"], found["prompt_length"]) == (written.text, len(written.prompt_ids))
    assert_close(found["weights"], truth(model, written.prompt_ids + written.token_ids, "weights"))
    assert ask(client, token_ids=written.prompt_ids + written.token_ids)["weights"] == found["weights"]


def test_the_answer_goes_into_bertviz(client):
    head_view = pytest.importorskip("bertviz").head_view
    found = ask(client, text="The red lantern")
    page = head_view(torch.tensor(found["weights"])[:, None], found["query_tokens"], html_action="return").data
    assert '" lantern"' in page
    found = ask(client, text="Come in.", target="Entrez, je vous prie.")
    tokens = {"encoder_tokens": found["key_tokens"], "decoder_tokens": found["query_tokens"]}
    page = head_view(cross_attention=torch.tensor(found["weights"])[:, None], **tokens, html_action="return").data
    assert '" vous"' in page


def test_a_replay_stops_at_its_layer_and_is_not_repeated(client, models):
    runs, text = [], "Who has the key? " * 8
    hooks = [
        block.register_forward_hook(lambda it, *_: runs.append(it.attention.layer)) for block in models["mixed"].blocks
    ]
    try:
        ask(client, text=text, layers=[2])
        assert set(runs) == {0, 1}
        runs.clear()
        for change in {"keys": [3, 9]}, {"heads": [1]}, {"view": "history"}, {"layers": [0, 1]}, {"format": "npy"}:
            ask(client, **{"text": text, "layers": [2]} | change)
        assert not runs
        ask(client, text=text, layers=[3])
        assert set(runs) == {2}
    finally:
        for hook in hooks:
            hook.remove()


def test_a_translation_has_a_block_for_each_sentence(client, models):
    model, sentences = models["en-fr"], ["The gate is shut.", "Who has the key?", "The gate is shut."]
    found = ask(client, model="en-fr", text=" ".join(sentences))
    assert found["target"] == model.translate(" ".join(sentences))
    parts = [model.align(source, model.translate(source), ("en", "fr")) for source in sentences]
    assert found["key_tokens"] == [token for part in parts for token in part.source_tokens]
    assert found["query_tokens"] == [token for part in parts for token in part.target_tokens]
    expected = [torch.block_diag(*(part.weights[layer, 0] for part in parts)) for layer in found["layers"]]
    assert_close(found["weights"], torch.stack(expected)[:, None])
    assert ask(client, text=" ".join(sentences), target=found["target"])["weights"] == found["weights"]


def test_a_translation_shows_what_the_network_read(client):
    text = "Send %s to https://example.org 🎁 today."
    reported = client.post("/translate", json={"q": text, "source": "en", "target": "fr", "attention": 1}).json()
    found = ask(client, model="en-fr", text=text)
    assert found["target"] == reported["translatedText"]
    assert found["key_tokens"] == reported["attention"][0]["source_tokens"]


def test_a_given_target_is_rows_by_columns_even_with_other_sentences(client, models):
    text, target = "Come in. Sit down.", "Entrez et asseyez-vous donc, je vous en prie."
    expected = models["en-fr"].align(text, target, ("en", "fr")).weights
    assert expected.shape[2] > expected.shape[3]
    assert_close(ask(client, text=text, target=target)["weights"], expected)
    found = ask(client, text=text, target=target, max_size=4)
    assert_close(found["weights"], pooled(expected, Grid(*map(range, expected.shape[2:]), found["pooling"]), "weights"))


def picture(stroke):
    image, file = Image.new("L", (28, 28)), io.BytesIO()
    image.paste(255, stroke)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


IMAGES = [picture((12, 4, 15, 24)), picture((0, 0, 0, 0)), picture((5, 12, 23, 15))]


def test_a_bag_has_a_weight_for_each_image(client):
    found, classified = ask(client, images=IMAGES), client.post("/classify-bag", json={"images": IMAGES}).json()
    assert_close(found["weights"], torch.tensor([[[classified["weights"]]]]))
    assert (found["query_tokens"], found["key_tokens"], found["label"]) == (
        ["bag"],
        ["0", "1", "2"],
        classified["label"],
    )


def test_npy_holds_the_same_numbers(client):
    array = np.load(io.BytesIO(ask(client, text=LONG, format="npy").content))
    assert array.dtype == np.float32
    assert np.array_equal(array, np.array(ask(client, text=LONG)["weights"], np.float32))


@pytest.mark.parametrize(
    "body",
    [
        {"text": "$x$ <script> $\\frac{$ 鬱\n\t\u202e", "layers": [0]},
        {"text": LONG, "view": "history", "max_size": 40, "heads": [0]},
        {"text": LONG, "layers": [0], "heads": [0], "queries": [0, 1], "keys": [50, 400]},  # nothing but the future
        {"text": "Come in.", "target": "Entrez.", "tokens": False},
        {"images": IMAGES},
    ],
)
def test_pictures_are_drawn_without_warnings(client, body):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        answer = ask(client, format="png", **body)
    assert answer.headers["content-type"] == "image/png"
    assert np.asarray(Image.open(io.BytesIO(answer.content))).std() > 5


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"text": LONG * 3, "max_size": 2000}, "choose fewer layers or heads"),
        ({"text": "a", "max_new_tokens": 1500, "max_size": 2000}, "lower max_size to 512"),
        ({"text": LONG * 6}, "limit of 2000 tokens; shorten the text, or serve with a larger --max-context"),
        ({"text": "a", "max_new_tokens": 1999}, "over the context limit of 2000"),
        ({"text": "a" * 10**6}, "characters make at least"),
        ({"text": "a" * 10**6}, "--max-context"),
        ({}, "exactly one of"),
        ({"text": "a", "images": IMAGES}, "exactly one of"),
        ({"text": ""}, "text"),
        ({"text": "a\ud800"}, "text"),
        ({"text": "a", "target": "\ud800"}, "target"),
        ({"text": "a", "layer": None}, "layer"),
        ({"text": "a", "layers": [4]}, "no layer 4"),
        ({"text": "a", "layers": []}, "layers"),
        ({"text": "a", "layers": [True]}, "whole number"),
        ({"text": "a", "heads": [-1]}, "heads"),
        ({"text": "a", "heads": [1, 1]}, "only once"),
        ({"text": "a", "queries": [1, 1]}, "start < stop <= 2"),
        ({"text": "a", "keys": [0, 3]}, "start < stop <= 2"),
        ({"text": "a", "keys": [0, 10**30]}, "keys"),
        ({"text": "a", "max_size": 0}, "max_size"),
        ({"text": "a", "max_size": float("nan")}, "max_size"),
        ({"text": "a", "view": "x"}, "view"),
        ({"text": "a", "model": "x"}, "choose from mixed"),
        ({"token_ids": [1, 10**6]}, "token ids must lie"),
        ({"token_ids": [1], "model": "en-fr"}, "needs a text"),
        ({"text": "a", "model": "bags"}, "needs images"),
        ({"images": IMAGES, "model": "mixed"}, "needs a text"),
        ({"images": ["?"]}, "images.0"),
        ({"images": IMAGES[1:2]}, "blank"),
        ({"text": "a", "model": "mixed", "target": "b"}, "target is for a translator"),
        ({"text": "a", "model": "en-fr", "view": "history"}, "for a language model"),
        ({"text": "a", "languages": ["en", "de"]}, "languages"),
        ({"text": "1 + 2", "model": "en-fr"}, "no words"),
        ({"text": "a", "target": " "}, "target: it is empty"),
        ({"text": "Come in. " * 900, "target": "Entrez."}, "900 sentences"),
        ({"text": "a " * 30_000, "model": "en-fr"}, "50,000"),
    ],
)
def test_bad_requests_are_refused_in_words(client, body, words):
    answer = client.post("/attention-map", content=json.dumps(body), headers={"content-type": "application/json"})
    assert (answer.status_code, answer.json()["error_type"]) == (422, "validation")
    assert words in answer.json()["error"]


def test_null_means_not_given(client):
    fields = ["layers", "heads", "queries", "keys", "max_size", "view", "max_new_tokens", "target", "images", "tokens"]
    assert ask(client, text="The red", **dict.fromkeys(fields)) == ask(client, text="The red")


def test_numbers_that_are_not_finite_are_an_error(client):
    answer = client.post("/attention-map", json={"model": "broken", "text": LONG})
    assert (answer.status_code, answer.json()["error_type"]) == (424, "generation")
    assert "layer 1" in answer.json()["error"]
    assert ask(client, model="broken", text=LONG, layers=[0], max_size=2)["layers"] == [0]


def test_a_text_far_too_long_is_refused_by_its_beginning(client, models, monkeypatch):
    tokenizer, read, text = models["mixed"].tokenizer, [], LONG * 300
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "longest", 10**4)  # so that the count of characters tells nothing
    monkeypatch.setattr(tokenizer, "encode", lambda text, *more: read.append(len(text)) or encode(text, *more))
    assert "characters make at least" in client.post("/attention-map", json={"text": text}).json()["error"]
    assert 0 < sum(read) < len(text) / 10
