"""Converted models and their adapters."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import heedful
from heedful import InputError, loading
from heedful.cli import main
from heedful.kernels.selective import reference
from heedful.model.lm_config import SelectorConfig
from tests.foreign import edit_json, save_hugging_face
from tests.tiny import tiny_converted, tiny_lm

IDS = torch.randint(2, 300, (2, 200), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_hugging_face(folder / "base", "llama")
    tiny_converted(heedful.load(folder / "base")).save(folder / "adapter")
    return folder


@pytest.fixture
def base(saved_once, tmp_path):
    """A copy, which the adapter does not name."""
    return shutil.copytree(saved_once / "base", tmp_path / "moved")


@pytest.fixture
def adapter(saved_once, tmp_path):
    return shutil.copytree(saved_once / "adapter", tmp_path / "adapter")


def edit_weights(folder, change):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file({n: change(n, w.clone()) for n, w in weights.items()}, folder / "model.safetensors")


def edit_adapter(folder, group, **fields):
    header = json.loads((folder / "config.json").read_text())
    header["config"][group] |= fields
    (folder / "config.json").write_text(json.dumps(header))


def test_each_layer_attends_as_defined_and_silent_selectors_change_nothing():
    model, sights, outputs = tiny_converted().double(), [], []
    model.blocks[2].attention.out.weight.copy_(torch.eye(32, 64))
    model.blocks[2].down.weight.zero_()
    model.blocks[2].register_forward_hook(lambda _, given, out: outputs.append(out - given[0]))
    model.features(IDS, observer=sights.append)
    sight = sights[2]
    defined = reference.attention(sight.q, sight.k, sight.v, sight.selector, 6.0).transpose(1, 2).flatten(2)
    torch.testing.assert_close(outputs[0], defined[..., :32])

    model, original = tiny_converted(tiny_lm("softmax")), tiny_lm("softmax")
    assert (model(IDS) - original(IDS)).abs().mean() > 0.1
    for selector in model.selectors():
        selector.rate.bias.fill_(-100)
    torch.testing.assert_close(model(IDS), original(IDS), atol=1e-4, rtol=0)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 199), st.booleans()), max_size=6))
def test_results_depend_neither_on_chunks_nor_on_when_eviction_runs(cuts):
    model, evicts = tiny_converted(cutoff=1.0).double(), dict(cuts) | {200: True}
    cache, found = model.new_cache(200), []
    for stop in sorted(evicts):
        found.append(model(IDS[:, cache.length : stop], cache))
        if evicts[stop]:
            cache.evict()
    torch.testing.assert_close(torch.cat(found, 1), model(IDS))
    assert cache.alive().float().mean() / 200 <= cache.kept < 0.7


def test_blocks_compile_whole_and_only_the_selectors_learn():
    model = tiny_converted(layers=2)
    model.selectors().requires_grad_(True)
    compiled, gradients = torch.compile(lambda block, x, step: block(x, step), fullgraph=True, backend="aot_eager"), []
    for run in compiled, lambda block, x, step: block(x, step):
        step = model.new_pass(0, 40, memory=[])
        x = model.embed(IDS[:, :40], step)
        for block in model.blocks:
            x = run(block, x, step)
        gradients.append(torch.autograd.grad(x.square().mean() + sum(step.memory), [*model.selectors().parameters()]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_every_family_is_saved_opened_and_served(family, tmp_path):
    save_hugging_face(tmp_path / "base", family, **({"sliding_window": None} if family == "mistral" else {}))
    made = tiny_converted(heedful.load(tmp_path / "base", dtype=torch.bfloat16))
    made.save(tmp_path / "adapter")
    assert sorted(path.name for path in (tmp_path / "adapter").iterdir()) == ["config.json", "model.safetensors"]
    assert torch.equal(heedful.load(tmp_path / "adapter", dtype=torch.bfloat16)(IDS), made(IDS))
    model, prompt = heedful.load(tmp_path / "adapter"), IDS[0, :150].tolist()
    with heedful.Engine(model, cache_gib=0.1) as engine:
        (result,) = engine.generate([prompt], max_new_tokens=8, ignore_eos=True)
    logits = model(torch.tensor([prompt + result.token_ids]))[0, 149:-1, : len(model.tokenizer)]
    assert result.token_ids == logits.argmax(1).tolist() and result.cache_kept < 0.95


def test_a_base_that_has_moved_is_asked_for_and_may_be_in_another_type_or_format(adapter, base, tmp_path, capsys):
    expected = heedful.load(adapter)(IDS)
    edit_adapter(adapter, "base", source=str(tmp_path / "gone"))
    with pytest.raises(InputError, match=r"base model cannot be opened: .*gone.*--base"):
        heedful.load(adapter)
    assert not main(["generate", f"--model={adapter}", f"--base={base}", "--max-new-tokens=2", "The"])
    heedful.load(base).save(tmp_path / "ours")
    assert torch.equal(heedful.load(adapter, base=tmp_path / "ours")(IDS), expected)
    edit_weights(base, lambda _, weight: weight.bfloat16())
    assert heedful.load(adapter, base=base).config.selector.cutoff == 6


@pytest.mark.parametrize("changed", ["1.self_attn.k_proj", "0.mlp.down_proj", "model.norm"])
def test_a_base_with_one_tensor_tuned_is_refused(adapter, base, changed):
    edit_weights(base, lambda name, weight: weight * (1.01 if changed in name else 1))
    with pytest.raises(InputError, match="moved is not the model that this adapter was trained on: its weights differ"):
        heedful.load(adapter, base=base)


def test_other_faults_are_named(adapter, base):
    edit_json(base / "config.json", rms_norm_eps=0.01)
    for source, options, message in [
        (adapter, {"base": base}, "its norm_eps is 0.01"),
        (adapter, {"base": adapter}, "is an adapter itself"),
        (adapter, {"base": "bags"}, "not a language model"),
        (base, {"base": base}, "only an adapter takes --base"),
    ]:
        with pytest.raises(InputError, match=message):
            heedful.load(source, **options)
    for fields, message in ({"size": 9}, r"0\.ballot\.bias is \[28\]"), ({"cutoff": 0}, "selector.cutoff"):
        edit_adapter(adapter, "selector", **fields)
        with pytest.raises(InputError, match=message):
            heedful.load(adapter)
    edit_json(adapter / "config.json", format="heedful/2")
    with pytest.raises(InputError, match="has format 'heedful/2'"):
        heedful.load(adapter)
    for model in tiny_lm("softmax", "dilution"), tiny_converted():
        with pytest.raises(InputError, match="all have softmax attention"):
            model.add_selectors(SelectorConfig())


def test_a_converted_model_that_was_never_loaded_is_saved_whole(tmp_path):
    (model := tiny_converted()).save(tmp_path)
    assert torch.equal(heedful.load(tmp_path)(IDS), model(IDS))


def test_a_shipped_adapter_opens_by_name_and_is_not_among_the_defaults(adapter, monkeypatch):
    monkeypatch.setattr(loading, "WEIGHTS", adapter.parent)
    assert loading.shipped() == [] and loading.shipped("adapter") == ["adapter"]
    assert heedful.load("adapter").config.selector
