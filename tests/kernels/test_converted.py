"""A converted model's prefill, decoding and maps, by both paths, against the float64 definition."""

import math

import pytest
import torch

from heedful.kernels.maps.grid import Grid
from heedful.kernels.maps.op import new_trace
from heedful.kernels.maps.trace import ALIVE
from heedful.kernels.selective import reference
from heedful.model.paged.decoding import decode
from heedful.model.paged.pool import page_bytes
from heedful.model.paged.slots import PagedSlots
from tests.definition import drain, pooled
from tests.kernels.harness import DEVICE, PATHS, error, on_path
from tests.kernels.test_decode import prefill, scattered_pool
from tests.tiny import tiny_converted

BARS = {torch.float32: 1e-4, torch.float16: 2e-2}
SMALL = {"layers": 2, "heads": 2, "kv_heads": 1}


def text(length):
    return torch.randint(300, (length,), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def sights_of(model, ids):
    sights = []
    model.features(ids[None], observer=sights.append)
    return sights


def history_of(sight):
    return reference.history(*(x[:, None].double() for x in sight.selector))[0, 0]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "size", "evict"), [(torch.float32, 5, True), (torch.float16, 16, False)], ids=str)
def test_a_ragged_padded_batch_decodes_as_the_full_pass(path, dtype, size, evict, monkeypatch):
    if path == "triton":
        monkeypatch.setattr("heedful.kernels.decode.attention.MIN_SPLITS", 2)
        monkeypatch.setattr("heedful.kernels.decode.attention.PROGRAMS", 1)
        monkeypatch.setattr("heedful.kernels.decode.voting.SPLITS", 1 + evict)
    model, exact = (tiny_converted(size=size, cutoff=2.0, **SMALL).to(DEVICE, dtype) for _ in range(2))
    exact, lengths, steps, pool = exact.double(), [0, 383, 63], 3, scattered_pool(model, 3, 400)
    texts = [text(length + steps) for length in lengths]
    pool.bounds = pool.bounds if evict else [math.inf] * 2
    with on_path("pytorch"):
        for row, (ids, length) in enumerate(zip(texts, lengths, strict=True), 1):
            prefill(model, pool, row, ids[:length])
    assert (pool.size(1, 2, 383) < 200) == evict
    for step in range(steps):
        newest = torch.stack([*(ids[n + step] for ids, n in zip(texts, lengths, strict=True)), texts[0][0]])
        batch = torch.tensor([[1, 2, 3, 0], [*(n + step for n in lengths), 0], [0, 1, 0, 0]], device=DEVICE)
        with on_path(path):
            logits = decode(model, pool, newest, *batch)
        for found, ids, length in zip(logits, texts, lengths, strict=False):
            assert error(found, exact(ids[None, : length + step + 1])[0, -1]) < BARS[dtype]
    sights = sights_of(exact, texts[1])
    weights = torch.stack([reference.weights(it.q, it.k, it.selector, 2.0)[0, :, -1] for it in sights]).mean((0, 1))
    assert error(pool.gaze(2, 385), weights) < BARS[dtype]
    for layer, sight in enumerate(sights):
        listing = pool.listing(layer, 2, 386)
        expected = history_of(sight)[-1, pool.storage.positions[listing.pages][listing.used]]
        assert error(PagedSlots(pool, layer, 2, 386, 386).history[0], expected) < BARS[dtype]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@torch.inference_mode()
def test_padded_fused_chunks_give_the_full_pass_and_keep_just_the_keys_under_the_cutoff():
    fused = pytest.importorskip("heedful.model.paged.fused_prefill", exc_type=ImportError)
    model, ids = tiny_converted(size=5, cutoff=2.0, **SMALL).to(DEVICE), text(150)
    pool, expected = scattered_pool(model, 1, 192), model.features(ids[None])[0]
    for start, stop, padding in (0, 71, 57), (71, 150, 3):
        pasts = [pool.size(layer, 1, start) for layer in range(2)]
        step = fused.FusedPrefill(pool, ids.new_tensor([1, start, stop - start]), stop - start + padding, pasts, True)
        found = model.run_layers(model.embed(torch.cat([ids[start:stop], ids[:padding]]), step), step)
        assert error(found[:-padding], expected[start:stop]) < 1e-4
        pool.evict([1], [stop])
    for layer, sight in enumerate(sights_of(model, ids)):
        listing, alive = pool.listing(layer, 1, 150), (history_of(sight)[-1] <= 2).nonzero()[:, 0]
        assert torch.equal(pool.storage.positions[listing.pages][listing.used].sort().values.long(), alive)
        assert len(alive) < 140


@pytest.mark.parametrize("path", PATHS)
def test_maps_hide_a_key_from_the_query_at_which_it_dies(path, monkeypatch):
    monkeypatch.setattr("heedful.kernels.maps.chunked.ChunkedTrace.LEAST_SPAN", 96)
    if path == "triton":
        monkeypatch.setattr("heedful.kernels.maps.fused.FusedTrace.LEAST_SPAN", 160)
    sight = sights_of(tiny_converted(size=24, cutoff=2.0, **SMALL).to(DEVICE), text(250))[0]
    with on_path(path):
        trace = new_trace("selective", sight.q[0], sight.k[0], 2.0, sight.selector)
    f, exact = history_of(sight)[:-1], [x.double() for x in (sight.q, sight.k, *sight.selector)]
    truths = {"weights": reference.weights(*exact[:2], exact[2:], 2.0)[0], "history": f.tril().expand(2, -1, -1)}
    for view, truth in truths.items():
        for grid in Grid(range(250), range(250), 100), Grid(range(170, 201), range(165, 171), 1):
            found = drain(trace.pooled(view, [0, 1], grid)).double()
            torch.testing.assert_close(found, pooled(truth, grid, view), atol=1e-4, rtol=1e-4)
    died_at = drain(trace.died_at())
    assert torch.equal(died_at, torch.where((f > 2).any(0), (f > 2).int().argmax(0), ALIVE))
    assert 20 < (died_at == ALIVE).sum() < 200


def test_the_share_that_an_entry_is_said_to_take_is_what_a_page_takes():
    model = tiny_converted().bfloat16()
    assert page_bytes(model) == pytest.approx(model.config.entry_share * 64 * 2 * 2 * 16 * 2)
