"""The fused prefill against the model's own pass. Without a GPU the kernels run in Triton's interpreter."""

import pytest
import torch

from tests.tiny import tiny_lm

pytest.importorskip("triton")

from heedful.kernels.prefill.copying import copy_pages
from heedful.model.paged.fused_prefill import FusedPrefill
from heedful.model.paged.pool import Pool
from heedful.model.paged.slots import PagedSlots

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [
    {"positions": "rope", "kv_heads": 1},
    {"positions": "rope", "head_dim": 24, "qk_norm": False, "key_shift": False, "channel_norm": True},
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_padded_chunks_leave_the_same_states_and_cache_as_plain_ones(shape):
    model = tiny_lm("selective", "dilution", "softmax", heads=2, **shape).to(DEVICE)
    for name, weight in model.named_parameters():
        if name.endswith("_gain"):
            weight.uniform_(0.5, 1.5)
    ids, layers = torch.randint(300, (150,), device=DEVICE), range(3)
    fused, plain = pools = [Pool(model, 9, 1, 192, model.eviction_bounds(192)) for _ in range(2)]
    for pool in pools:
        for part in pool.storage[:3]:
            part.fill_(torch.nan)
        pool.assign([(layer, 1, 0, [7 + layer, 1 + layer, 4 + layer]) for layer in layers])

    for start, stop, padding in (0, 71, 57), (71, 150, 3):
        pasts = [fused.size(layer, 1, start) for layer in layers]
        step = FusedPrefill(fused, ids.new_tensor([1, start, stop - start]), stop - start + padding, pasts, True)
        found = model.run_layers(model.embed(torch.cat([ids[start:stop], ids[:padding]]), step), step)
        step = model.new_pass(start, stop, caches=[PagedSlots(plain, layer, 1, start, stop) for layer in layers])
        expected = model.run_layers(model.embed(ids[None, start:stop], step), step)[0]
        torch.testing.assert_close(found[:-padding], expected, atol=2e-3, rtol=1e-3)
        assert fused.evict([1], [stop]) == plain.evict([1], [stop])

    listing = plain.listing([0, 1, 2], 1, 150)
    kept = [pool.storage.positions[listing.pages][listing.used] for pool in pools]
    assert torch.equal(*kept)
    for layer in 0, 1:
        histories = [PagedSlots(pool, layer, 1, 150, 150).history for pool in pools]
        torch.testing.assert_close(*histories, atol=1e-3, rtol=1e-3)


def test_pages_are_copied_whole():
    part, pairs = torch.randn(5, 3, 1500, device=DEVICE), torch.tensor([[1, 4], [3, 0]], device=DEVICE)
    expected = part[[3, 1, 2, 3, 1]]
    copy_pages(part, pairs)
    assert torch.equal(part, expected)
