"""Prefill into the paged pool and batched decoding, by both paths, against the model with no cache."""

import math
import random

import pytest
import torch

from heedful.kernels.selective import reference
from heedful.model.paged.decoding import decode
from heedful.model.paged.pool import Pool
from heedful.model.paged.slots import PagedSlots
from tests.definition import defined
from tests.kernels.harness import DEVICE, PATHS, error, on_path
from tests.tiny import FOREIGN, tiny_lm

YARN = {"kind": "yarn", "factor": 4, "original_context": 100, "gain": 1.1}
MODELS = {
    "selective": {"operators": ("selective",), "layers": 2, "heads": 2},
    "dilution": {"operators": ("dilution",), "layers": 1, "heads": 2, "qk_norm": False},
    "hybrid, grouped, odd sizes": {
        "operators": ("softmax", "dilution", "selective"),
        "heads": 3,
        "kv_heads": 1,
        "head_dim": 24,
        "width": 40,
        "hidden": 50,
        "positions": "rope",
    },
    "plain softmax": {"operators": ("softmax",), "layers": 1, "heads": 2, "qk_norm": False, "key_shift": False},
}
ARCHITECTURES = {
    "gpt-2": {"norm": "layer", "biases": ("norm", "qkv", "out", "mlp"), "mlp": "gelu_tanh", "positions": "learned"},
    "llama, 9 heads on 3": {"heads": 9, "kv_heads": 3, "head_dim": 64, "positions": "rope", "width": 72},
    "qwen2": {"biases": ("qkv", "mlp"), "tied": False, "positions": "rope", "rope_scaling": YARN},
    "qwen3": {"channel_norm": True, "kv_heads": 1, "head_dim": 128, "positions": "rope"},
    "published hybrid": {
        "operators": ("selective", "dilution"),
        "layers": 2,
        "norm": "layer",
        "mlp": "gelu",
        "width": 300,
        "hidden": 171,
        "positions": "rope",
        "rope_layers": (True, False),
    },
}
for name, fields in ARCHITECTURES.items():
    MODELS[name] = FOREIGN | {"operators": ("softmax",), "layers": 1, "heads": 2, "context": 400} | fields


def scattered_pool(model, rows, length):
    """Every row has its pages, in no order, and they are full of NaN."""
    layers, places = model.config.layers, math.ceil(length / 64)
    entries = [(layer, row, place) for layer in range(layers) for row in range(1, rows + 1) for place in range(places)]
    pool = Pool(model, len(entries), rows, length, model.eviction_bounds(length))
    for part in pool.storage:
        part.fill_(torch.nan if part.is_floating_point() else -(2**30))
    pages = random.Random(0).sample(range(1, len(entries) + 1), len(entries))
    pool.assign([(*entry, [page]) for entry, page in zip(entries, pages, strict=True)])
    return pool


def prefill(model, pool, row, ids):
    for start in range(0, len(ids), 97):
        stop = min(start + 97, len(ids))
        caches = [PagedSlots(pool, layer, row, start, stop) for layer in range(model.config.layers)]
        step = model.new_pass(start, stop, caches=caches)
        model.run_layers(model.embed(ids[None, start:stop], step), step)
        if min(pool.bounds) < math.inf:
            pool.evict([row], [stop])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in MODELS), ("selective", torch.bfloat16), ("dilution", torch.float16)]
    + [pytest.param(name, torch.bfloat16, marks=pytest.mark.gpu) for name in ARCHITECTURES],
    ids=str,
)
def test_a_ragged_padded_batch_decodes_as_the_full_pass(path, name, dtype, monkeypatch):
    monkeypatch.setattr("heedful.kernels.decode.slabs.SLACK", 4)  # the short rows share a slab, and the long one not
    if path == "triton":
        monkeypatch.setattr("heedful.kernels.decode.attention.MIN_SPLITS", 2)
        monkeypatch.setattr("heedful.kernels.decode.attention.PROGRAMS", 1)
    model, lengths, steps = tiny_lm(**MODELS[name]).to(DEVICE, dtype), [0, 319, 63], 3
    exact = tiny_lm(**MODELS[name]).to(DEVICE, dtype).double()
    texts = [torch.randint(300, (n + steps,), generator=torch.Generator().manual_seed(n)).to(DEVICE) for n in lengths]
    pool, bar = scattered_pool(model, 3, 400), {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
    with on_path("pytorch"):
        for row, (text, length) in enumerate(zip(texts, lengths, strict=True), 1):
            prefill(model, pool, row, text[:length])
    for step in range(steps):
        ids = torch.stack([*(text[n + step] for text, n in zip(texts, lengths, strict=True)), texts[0][0]])
        batch = torch.tensor([[1, 2, 3, 0], [*(n + step for n in lengths), 0], [0, 1, 0, 0]], device=DEVICE)
        with on_path(path):
            logits = decode(model, pool, ids, *batch)
        for found, text, length in zip(logits, texts, lengths, strict=False):
            assert error(found, exact(text[None, : length + step + 1])[0, -1]) < bar
        sights = []
        exact.features(texts[1][None, : 320 + step], observer=sights.append)
        weights = torch.stack([defined(it.operator, it.q[0], it.k[0], "weights")[:, -1] for it in sights]).mean((0, 1))
        assert error(pool.gaze(2, 319 + step), weights) < bar
    if name == "selective":
        assert max(pool.size(layer, 2, 319) for layer in range(2)) < 200


def test_no_possible_query_gives_the_evicted_keys_a_weight_that_matters():
    """The worst query for a key points from key 0 towards it, at the full norm that QK-norm allows."""
    model, sights = tiny_lm("selective", layers=1, kv_heads=2, positions="rope").to(DEVICE), []
    model.blocks[0].attention.gain.copy_(torch.tensor([0.3, 1, -3, 2]))
    ids, pool = (
        torch.randint(300, (600,), generator=torch.Generator().manual_seed(0)).to(DEVICE),
        scattered_pool(model, 1, 600),
    )
    prefill(model, pool, 1, ids)
    model.features(ids[None], observer=sights.append)
    k, f = sights[0].k[0].repeat_interleave(2, 0), reference.history(sights[0].q, sights[0].k)[0, 0, -1]
    worst = ((k - k[:, :1]).norm(dim=-1) * model.blocks[0].attention.gain.abs()[:, None]).amax(0) - f
    gone = torch.ones(600, dtype=torch.bool, device=DEVICE)
    listing = pool.listing(0, 1, 600)
    gone[pool.storage.positions[listing.pages][listing.used]] = False
    assert worst[gone].exp().max() < 2**-24 / 600 < worst[~gone].exp().min() * 2
    assert (f[gone] < pool.bounds[0]).sum() > 10  # which the layer's bound alone would have kept
