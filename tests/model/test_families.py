"""Hugging Face's families, against transformers."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import heedful
from heedful import InputError
from heedful.cli import main
from tests.foreign import edit_json, save_hugging_face
from tests.tiny import TEXT

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
ROPE = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama, sharded": ("llama", {"shard": "50KB"}),
    "llama, tied, biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 32}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 5000.0}}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 20}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn"}, "head_dim": 32}),
    "qwen3": ("qwen3", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "gpt2": ("gpt2", {}),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 50}),
}
IDS = torch.randint(2, 300, (2, 100), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def llama_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_hugging_face(folder, "llama", "metaspace")
    return folder


@pytest.fixture
def llama(llama_once, tmp_path):
    return shutil.copytree(llama_once, tmp_path / "llama")


def check_greedy(model, theirs, prompt, count):
    """Each token from the engine is transformers' likeliest real one, given those before it."""
    with heedful.Engine(model, max_context=200, cache_gib=0.1) as engine:
        found = engine.generate([prompt], max_new_tokens=count, ignore_eos=True)[0].token_ids
    logits = theirs(torch.tensor([prompt + found])).logits[0, len(prompt) - 1 : -1, : len(model.tokenizer)]
    assert found == logits.argmax(1).tolist()


def check_maps(model, theirs, ids):
    wanted = torch.cat(theirs(torch.tensor([ids]), output_attentions=True).attentions)
    np.testing.assert_allclose(heedful.attention_map(model, token_ids=ids).weights, wanted, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_logits_tokens_and_maps_match_and_survive_saving(name, tmp_path):
    theirs = save_hugging_face(tmp_path / "theirs", MODELS[name][0], **MODELS[name][1])
    model = heedful.load(tmp_path / "theirs")
    torch.testing.assert_close(model(IDS), theirs(IDS).logits, atol=1e-3, rtol=0)
    check_greedy(model, theirs, IDS[0, :60].tolist(), 8)
    check_maps(model, theirs, IDS[0, :20].tolist())
    model.save(tmp_path / "ours")
    again, chat = heedful.load(tmp_path / "ours"), [{"role": "user", "content": "Who has the key?"}]
    assert torch.equal(again(IDS), model(IDS))
    assert (again.encode_chat(chat), again.end_tokens, again.max_context) == (model.encode_chat(chat), {1}, 256)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("qwen2, yarn", {"original_max_position_embeddings": 16}), ("gpt2", {"num_attention_heads": 6})],
)
def test_a_field_that_overrides_another_in_transformers_does_so_here(name, fields, tmp_path):
    before = save_hugging_face(tmp_path, MODELS[name][0], **MODELS[name][1])
    edit_json(tmp_path / "config.json", **fields)
    wanted = type(before).from_pretrained(tmp_path)(IDS).logits
    assert not torch.allclose(wanted, before(IDS).logits, atol=0.1)
    torch.testing.assert_close(heedful.load(tmp_path)(IDS), wanted, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_it_opens_straight_onto_a_gpu_and_decodes_there(name, tmp_path):
    theirs = save_hugging_face(tmp_path, MODELS[name][0], **MODELS[name][1])
    model = heedful.load(tmp_path, "cuda", torch.float32)
    torch.testing.assert_close(model(IDS).cpu(), theirs(IDS).logits, atol=1e-3, rtol=0)
    check_greedy(model, theirs, IDS[0, :60].tolist(), 8)


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_published_model_matches(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = heedful.load(name), AutoTokenizer.from_pretrained(name)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    text = "In 1851, the keeper's 🦉 flew\n\n  north<|endoftext|>Été 鬱. " + " ".join(TEXT)
    ids = model.encode(text)
    assert ids == tokenizer(text).input_ids
    assert model.tokenizer.decode(ids) == text.replace("<|endoftext|>", "")
    with torch.no_grad():
        torch.testing.assert_close(model(torch.tensor([ids])), theirs(torch.tensor([ids])).logits, atol=1e-3, rtol=0)
        check_greedy(model, theirs, ids[:20], 8)
        check_maps(model, theirs, ids[:12])
    if name == SMOL:
        chat = [{"role": "user", "content": "Name 3 owls."}]
        assert model.encode_chat(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids


def test_the_older_names_of_rope_fields_mean_the_same(tmp_path):
    theirs = save_hugging_face(tmp_path, "llama", rope_parameters=LLAMA3)
    older = {name.replace("rope_type", "type"): value for name, value in LLAMA3.items() if name != "rope_theta"}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=older, rope_theta=5000)
    torch.testing.assert_close(heedful.load(tmp_path)(IDS), theirs(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("mistral", {"sliding_window": 40}),
        ("qwen2", {"sliding_window": 40, "use_sliding_window": True, "max_window_layers": 1}),
        ("gpt2", {"n_positions": 40}),
    ],
)
def test_a_model_is_right_up_to_its_limit_and_refuses_more(model_type, fields, tmp_path):
    theirs, model = save_hugging_face(tmp_path, model_type, **fields), heedful.load(tmp_path)
    torch.testing.assert_close(model(IDS[:, :40]), theirs(IDS[:, :40]).logits, atol=1e-3, rtol=0)
    with pytest.raises(InputError, match=r"41 tokens .* limit of 40"):
        model(IDS[:, :41])
    with pytest.raises(InputError, match="limit of 40"):
        heedful.attention_map(model, token_ids=IDS[0, :41].tolist())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks a factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"layer_types": ["chunked_attention"]}, "layer_types"),
        ({"model_type": "falcon"}, "falcon model"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_size": 10**30}, "width"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"num_hidden_layers": 1}, "hold layers.1"),
        ({"intermediate_size": 71}, "should be"),
        ({"attention_bias": True}, "bias is absent"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_config_that_would_give_other_results_is_refused_by_name(llama, fields, named):
    edit_json(llama / "config.json", **fields)
    with pytest.raises(InputError, match=named):
        heedful.load(llama)


def test_only_safetensors_in_the_folder_are_read(llama):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        heedful.load(llama)
    for file, message in (
        ("../model.safetensors", "same folder"),
        ("model-2.safetensors", "model-2.safetensors is miss"),
    ):
        (llama / "model.safetensors.index.json").write_text(f'{{"weight_map": {{"a": "{file}"}}}}')
        with pytest.raises(InputError, match=message):
            heedful.load(llama)


def test_integer_weights_are_refused(llama):
    weights = {name: x.to(torch.int8) for name, x in safetensors.torch.load_file(llama / "model.safetensors").items()}
    safetensors.torch.save_file(weights, llama / "model.safetensors")
    with pytest.raises(InputError, match="int8"):
        heedful.load(llama)


def test_loading_draws_no_random_numbers_and_lets_go_of_the_file(llama):
    state, model = torch.get_rng_state(), heedful.load(llama)
    before = model(IDS)
    with (llama / "model.safetensors").open("r+b") as file:
        file.write(bytes(100_000))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(IDS), before)


def test_end_tokens_come_from_the_generation_config_and_the_tokenizer(llama):
    edit_json(llama / "generation_config.json", eos_token_id=[7, 9, 50_256])
    assert heedful.load(llama).end_tokens == {1, 7, 9}


def test_a_prompt_has_one_bos_unless_it_is_overridden(llama):
    plain = heedful.load(llama, bos=False).encode("Snow")
    assert plain[0] != 0
    assert heedful.load(llama).encode("Snow") == heedful.load(llama).encode("<s>Snow") == [0, *plain]
    assert heedful.load(llama, bos=1).encode("Snow") == [1, *plain]
    with pytest.raises(InputError, match="bos is 400"):
        heedful.load(llama, bos=400)
    with pytest.raises(InputError, match="only a language model"):
        heedful.load("bags", bos=1)


def test_without_a_tokenizer_it_works_on_ids_and_can_be_given_one(llama, tmp_path, capsys):
    wanted, file = heedful.load(llama)(IDS), (llama / "tokenizer.json").rename(tmp_path / "other.json")
    heedful.load(llama).save(tmp_path / "saved")
    for model in heedful.load(llama), heedful.load(tmp_path / "saved"):
        assert torch.equal(model(IDS), wanted)
        with pytest.raises(InputError, match="--tokenizer"):
            model.encode("Snow")
    main(["map", "Snow", "--model", str(llama), "--tokenizer", str(file), "--bos", "1", "--device", "cpu"])
    assert '"key_tokens":["<|end|>",' in capsys.readouterr().out
    with pytest.raises(InputError, match="8192 tokens, but vocab_size is 400"):
        heedful.load(llama, tokenizer="selective")


def test_a_vocabulary_and_merges_serve_as_a_tokenizer(tmp_path):
    import tokenizers

    save_hugging_face(tmp_path, "gpt2")
    wanted = heedful.load(tmp_path).encode("The red 🦉")
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / name).unlink()
    assert heedful.load(tmp_path).encode("The red 🦉") == wanted


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_tokenizer_marks_spaces_as_its_settings_say(tmp_path, family, settings):
    from transformers import AutoTokenizer

    save_hugging_face(tmp_path, family, "metaspace")
    named = {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|end|>", "unk_token": "<s>"}
    edit_json(tmp_path / "tokenizer_config.json", **named | settings)
    heedful.load(tmp_path).save(tmp_path / "saved")
    theirs, chat = AutoTokenizer.from_pretrained(tmp_path), [{"role": "user", "content": "the owls"}]
    for model in heedful.load(tmp_path), heedful.load(tmp_path / "saved"):
        for text in "the owls", " the owls", "  the\n owls ", "a<|end|>the", "a<|end|> the":
            assert model.encode(text) == theirs(text).input_ids
        assert model.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
