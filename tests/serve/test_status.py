import json
from types import SimpleNamespace

import httpx
import pytest
import torch
from fastapi.testclient import TestClient

from heedful.model.paged.pool import page_bytes
from heedful.model.translation.base import Translator
from heedful.serve.app import create_app
from tests.live import serving
from tests.tiny import TEXT, tiny_lm


class EnglishToFrench(Translator):
    pairs = (("en", "fr"),)

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))


def test_info_lists_every_model_and_describes_the_default_generator():
    models = {"en-fr": EnglishToFrench(), "mixed": tiny_lm("selective", "dilution"), "other": tiny_lm()}
    app = create_app(models, max_context=100, evict=False)
    info = TestClient(app).get("/info").json()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == ("mixed", 99, 100)
    assert (info["device"], info["dtype"], info["kernels"]) == ("cpu", "float32", "pytorch")
    translator, mixed, other = info["models"]
    assert (translator["name"], translator["kind"], translator["pairs"]) == ("en-fr", "translator", [["en", "fr"]])
    assert (mixed["layers"], mixed["heads"], mixed["max_context"], mixed["evict"]) == (3, 4, 100, False)
    assert mixed["operators"] == ["selective", "dilution", "selective"] and other["kind"] == "language model"


def test_the_models_share_one_cache_budget():
    models = {"one": tiny_lm(), "two": tiny_lm("dilution")}
    engines = create_app(models, cache_gib=2**-7).state.engines
    taken = sum((engines[name].stats.pages + 1) * page_bytes(model) for name, model in models.items())
    assert 0.99 * 2**23 < taken <= 2**23


def test_a_server_without_a_language_model_is_healthy_and_says_what_it_lacks():
    with TestClient(create_app({"en-fr": EnglishToFrench()})) as client:
        assert client.get("/health").status_code == client.get("/ping").status_code == 200
        assert client.get("/info").json()["model_id"] == "en-fr"
        assert "no language model" in client.post("/generate", json={"inputs": "a"}).json()["error"]


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["selective", "dilution"])
def test_a_gpu_server_streams_through_warm_triton_kernels(operator, monkeypatch):
    import triton

    model, compiled = tiny_lm(operator).place(torch.device("cuda"), torch.float32), []
    monkeypatch.setattr(f"heedful.kernels.{operator}.chunked.attend", None)  # the PyTorch path
    with serving(create_app({"tiny": model}, cache_gib=0.25)) as url, httpx.Client(base_url=url, timeout=120) as client:
        info = client.get("/info").json()
        assert (info["kernels"], info["device"]) == ("triton", "cuda:0")
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
        prompt, parameters = " ".join(TEXT * 9), {"max_new_tokens": 40, "ignore_eos": True, "attention": 3}
        answer = client.post("/generate_stream", json={"inputs": prompt, "parameters": parameters})
    monkeypatch.undo()
    tokens = [json.loads(line[6:])["token"] for line in answer.text.splitlines() if line.startswith("data: ")]
    ids = torch.tensor(model.encode(prompt) + [token["id"] for token in tokens])
    expected = tiny_lm(operator)(ids[None, :-1])[0, -40:].log_softmax(-1).gather(1, ids[-40:, None])[:, 0]
    assert [token["logprob"] for token in tokens] == pytest.approx(expected.tolist(), abs=1e-2)
    assert not compiled


def test_a_host_with_little_memory_starts_with_the_default_cache(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**30))
    model = tiny_lm("dilution")
    pages = create_app({"tiny": model}).state.engines["tiny"].stats.pages
    assert 0 < pages * page_bytes(model) <= 2**30
