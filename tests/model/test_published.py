"""The `dilution-attention/1` format."""

import json

import pytest
import safetensors.torch
import torch
from fastapi.testclient import TestClient

import heedful
from heedful import InputError
from heedful.serve.app import create_app
from tests.foreign import save_dilution, save_hugging_face

GOLDENS = "dilution-nope-a", "softmax-nope-a", "selective-nope-a", "softmax-rope-a", "alt6-a"


@pytest.mark.shared
@pytest.mark.parametrize("name", GOLDENS)
def test_a_golden_model_gives_the_authors_logits_and_tokens(name, shared_data):
    folder = shared_data.parent / "golden" / name
    model, wanted = heedful.load(folder), safetensors.torch.load_file(folder / "expected.safetensors")
    torch.testing.assert_close(model(wanted["input_ids"]), wanted["logits"], atol=5e-4, rtol=0)
    with heedful.Engine(model, max_context=128) as engine:
        found = engine.generate(wanted["input_ids"].tolist(), max_new_tokens=24)[0]
    assert found.token_ids == wanted["greedy"][0].tolist()


def test_with_biases_gelu_and_a_position_table_it_is_gpt_2_transposed(tmp_path):
    theirs, ids = save_hugging_face(tmp_path, "gpt2", activation_function="gelu"), torch.arange(50)[None]
    weights = {
        name: (x.T if ".c_" in name and x.ndim == 2 else x).contiguous() for name, x in theirs.named_parameters()
    }
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    shape = {"vocab_size": 400, "n_layers": 2, "d_model": 48, "n_heads": 3, "context_length": 256}
    fields = shape | {"attention": "softmax", "mlp": "gelu", "bias": True}
    (tmp_path / "config.json").write_text(json.dumps({"format": "dilution-attention/1", "model_config": fields}))
    torch.testing.assert_close(heedful.load(tmp_path)(ids), theirs(ids).logits, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "fields",
    [
        {"bid": "relu"},
        {"share_cumsum": "exclusive"},
        {"attention": "selective_x16"},
        {"layer_attention": ["selective_perhead"]},
        {"layer_attention": ["softmax", "softmax"]},
        {"n_heads": 3},
        {"novelty": 1},
    ],
    ids=str,
)
def test_ablations_and_faults_are_refused_by_name(fields, tmp_path):
    save_dilution(tmp_path, **fields)
    with pytest.raises(InputError, match=next(iter(fields))):
        heedful.load(tmp_path)


def test_without_the_hub_it_works_on_ids_and_never_samples_padding(tmp_path, monkeypatch):
    def unreachable(*_):
        raise InputError("the hub did not answer")

    monkeypatch.setattr("heedful.model.text.tokenizer_files.fetch", unreachable)
    save_dilution(tmp_path, 50_304, attention="selective")
    model = heedful.load(tmp_path)
    assert (model.bos, model.end_tokens) == (50_256, {50_256})
    assert model(torch.tensor([[5, 6]]))[0, -1].argmax() >= 50_257
    with heedful.Engine(model, max_context=64) as engine:
        assert max(engine.generate([[5, 6]], max_new_tokens=8)[0].token_ids) < 50_257
    with pytest.raises(InputError, match=r"did not answer.*--tokenizer"):
        model.encode("Snow")


@pytest.mark.hub
def test_the_published_vocabulary_gets_gpt_2s_tokenizer(tmp_path):
    save_dilution(tmp_path, 50_304)
    model, parameters = heedful.load(tmp_path), {"max_new_tokens": 20, "do_sample": True, "seed": 1, "details": True}
    with TestClient(create_app({"published": model}), base_url="http://localhost") as client:
        body = {"inputs": "Hello world", "parameters": parameters | {"decoder_input_details": True}}
        answer = client.post("/generate", json=body).json()
    ids = [token["id"] for token in answer["details"]["tokens"]]
    assert [token["id"] for token in answer["details"]["prefill"]] == [15496, 995]
    assert max(ids) < 50_257
    assert answer["generated_text"] == model.tokenizer.decode(ids)
