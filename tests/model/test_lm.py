import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import heedful
from heedful.kernels.selective import reference
from heedful.model.lm_config import LMConfig
from tests.tiny import tiny_lm

VARIANTS = {
    "selective": {"operators": ("selective",)},
    "dilution": {"operators": ("dilution",)},
    "softmax with rope": {"operators": ("softmax",), "positions": "rope", "qk_norm": False, "key_shift": False},
    "hybrid, grouped": {"operators": ("softmax", "dilution", "selective"), "kv_heads": 2, "positions": "rope"},
}


def random_ids(model, length, batch=2):
    return torch.randint(model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(length))


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=6)
@given(chunks=st.lists(st.integers(1, 200), min_size=1, max_size=4), evict=st.booleans())
def test_prefill_in_any_chunks_then_decoding_equals_the_full_pass(variant, chunks, evict):
    model = tiny_lm(**VARIANTS[variant]).double()
    sizes = [*chunks, 1, 1, 1]
    ids, cache, logits = random_ids(model, sum(sizes)), model.new_cache(sum(sizes)), []
    for chunk in ids.split(sizes, 1):
        logits.append(model(chunk, cache))
        if evict:
            cache.evict()
    torch.testing.assert_close(torch.cat(logits, 1), model(ids), atol=1e-8, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_token_does_not_change_earlier_logits(variant):
    model = tiny_lm(**VARIANTS[variant])
    ids = random_ids(model, 40)
    changed = ids.clone()
    changed[:, 30] = (changed[:, 30] + 1) % model.config.vocab_size
    before, after = model(ids), model(changed)
    torch.testing.assert_close(before[:, :30], after[:, :30])
    assert (before[:, 31:] - after[:, 31:]).abs().max() > 1e-2


def test_eviction_drops_exactly_the_keys_past_the_bound():
    model, sights = tiny_lm("selective"), []
    ids, cache = random_ids(model, 400, batch=1), model.new_cache(1000)
    model.features(ids, cache, observer=sights.append)
    histories = [reference.history(sight.q.double(), sight.k.double())[0, 0, -1] for sight in sights]
    cache.evict()
    for layer, history, bound in zip(cache.layers, histories, model.eviction_bounds(1000), strict=True):
        assert bound == pytest.approx(2 * 4 * 2 * 1.02 + math.log(1000 * 2**24))
        assert layer.positions.tolist() == (history <= bound).nonzero()[:, 0].tolist()
    assert 0 < cache.kept < 0.5


@pytest.mark.parametrize("fields", [{"operators": ("softmax",)}, {"operators": ("dilution",)}])
def test_without_a_bound_every_key_is_kept(fields):
    model = tiny_lm(**fields)
    cache = model.new_cache(400)
    model(random_ids(model, 400), cache)
    cache.evict()
    assert cache.kept == 1


def test_a_full_cache_refuses_more_and_stays_usable():
    model = tiny_lm()
    ids, cache = random_ids(model, 10), model.new_cache(10)
    model(ids[:, :8], cache)
    with pytest.raises(heedful.InputError, match="made for 10 tokens"):
        model(ids[:, :3], cache)
    torch.testing.assert_close(model(ids[:, 8:], cache), model(ids)[:, 8:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("ids", [[[4_000_000]], [[-1]], [1, 2], [[1.0]], [[]]])
def test_bad_ids_are_named(ids):
    with pytest.raises(heedful.InputError, match="input_ids"):
        tiny_lm()(torch.tensor(ids))


@pytest.mark.parametrize(
    ("change", "named"),
    [("kv_heads=3", "kv_heads"), ("head_dim=256", "head_dim"), ('operators=["linear"]', "operators"), ("x=1", "x")],
)
def test_a_bad_config_names_its_field(change, named):
    config = LMConfig(vocab_size=300, layers=2, width=8, hidden=8, heads=4, context=8)
    with pytest.raises(heedful.InputError, match=named):
        config.override([change])


def test_branches_go_on_from_one_place_in_turn():
    model = tiny_lm("selective", "dilution", "softmax")
    ids, cache = random_ids(model, 330), model.new_cache(400)
    model(ids[:, :300], cache)
    for tail in ids[:, 300:], ids[:, 300:].flip(1):
        wanted = model(torch.cat([ids[:, :300], tail], 1))[:, 300:]
        torch.testing.assert_close(model(tail, cache.branch()), wanted, atol=1e-4, rtol=0)
    assert cache.alive()[1:].tolist() == [[300, 300]] * 2
    assert 0 < cache.alive()[0].max() < 300


def test_a_training_step_is_one_graph():
    model = tiny_lm("softmax", positions="rope", norm="layer", biases=("qkv",)).requires_grad_()
    ids = random_ids(model, 20)
    compiled = torch.compile(lambda ids: model.logits(model.features(ids, skip=False)), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ids), model(ids))
