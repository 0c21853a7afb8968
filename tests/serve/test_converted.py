"""A converted model, through the engine, the routes and its benchmark."""

import re

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

import heedful
from heedful.cli import main
from heedful.kernels.selective import reference
from heedful.model import replay
from heedful.model.paged.pool import page_bytes
from heedful.serve.app import create_app
from tests.chatting import chatting
from tests.scripted import is_empty
from tests.tiny import FOREIGN, TEXT, tiny_converted, tiny_lm

LONG = " ".join(TEXT * 6)


def logprobs_of(model, ids):
    return model(torch.tensor([ids[:-1]]))[0].log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.parametrize("evict", [True, False])
def test_a_crowded_pool_scores_and_writes_as_the_model_without_a_cache(evict):
    model, text = tiny_converted(), torch.randint(3, 300, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    asks = {"max_new_tokens": 300, "ignore_eos": True, "temperature": 1.0, "seed": 0, "decoder_input_details": True}
    with heedful.Engine(model, cache_gib=(25 if evict else 34) * page_bytes(model) / 2**30, evict=evict) as engine:
        results = engine.generate([text[:90], text[100:130], text[200:220], text], **asks)
        assert engine.stats.preemptions and is_empty(engine)
    assert results[-1].cache_kept < 0.6 if evict else results[-1].cache_kept == 1
    for result in results:
        found = result.prompt_logprobs + [token.logprob for token in result.tokens]
        assert found == pytest.approx(logprobs_of(model, result.prompt_ids + result.token_ids), abs=1e-3)


def test_chat_and_maps_over_http(monkeypatch):
    monkeypatch.setitem(replay.PIECES, "cpu", (32, 96, 2**12))
    model, sights = chatting(tiny_converted()), []
    messages = [{"role": "user", "content": LONG}]
    with TestClient(create_app({"converted": model}, max_context=1000)) as client:
        chat = client.post(
            "/v1/chat/completions", json={"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True}
        )
        weights, history = (
            client.post(
                "/attention-map", json={"text": LONG, "layers": [2], "heads": [3], "view": view, "max_size": 512}
            ).json()
            for view in ("weights", "history")
        )
    best = model(torch.tensor([model.encode_chat(messages)]))[0, -1].log_softmax(0).max().item()
    assert chat.json()["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(best, abs=1e-3)

    model.features(torch.tensor([model.encode(LONG)]), observer=sights.append)
    q, k, *selector = (x.double() for x in (sights[2].q, sights[2].k, *sights[2].selector))
    np.testing.assert_allclose(weights["weights"][0][0], reference.weights(q, k, selector, 6.0)[0, 3], atol=2e-4)
    dead = reference.history(*(x[:, None] for x in selector))[0, 0, :-1] > 6
    assert history["died_at"][0] == [int(key.int().argmax()) if key.any() else None for key in dead.T]
    assert history["eviction_bounds"] == [6.0] and dead[-1].sum() > 50


def test_the_benchmark_fits_more_converted_streams_in_the_same_pool(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("heedful.bench.converted.QUIET", {"cpu": 1.0})
    tiny_lm("softmax", layers=1, **FOREIGN).save(tmp_path / "base")
    model = tiny_converted(heedful.load(tmp_path / "base"), cutoff=0.05)
    model.save(tmp_path / "adapter")
    (tmp_path / "book.txt").write_text(" ".join(TEXT * 40))
    command = ["bench", "converted", f"--text={tmp_path / 'book.txt'}", "--length=800", "--streams=4", "--device=cpu"]
    assert not main([*command, f"--model={tmp_path / 'adapter'}", f"--cache-gib={30 * page_bytes(model) / 2**30}"])
    assert re.findall(r"^(original|converted) +(\d+)", capsys.readouterr().out, re.M) == [
        ("original", "2"),
        ("converted", "4"),
    ]
    assert main([*command, f"--model={tmp_path / 'base'}"])
    assert "is not an adapter" in capsys.readouterr().err
