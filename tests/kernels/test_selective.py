"""What only selective attention does: skipping dead keys, and the memory loss."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from heedful.bench.cases import share_alive
from heedful.kernels.selective import reference
from heedful.kernels.selective.bound import death_limit
from heedful.kernels.selective.op import selective
from heedful.ops import selective_attention
from tests.kernels.harness import DEVICE, PATHS, error, normal, on_path, with_gradients


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("path", PATHS)
def test_dead_keys_are_not_read_unless_skipping_is_off(path):
    q, k, v = share_alive(0.1, (1, 2, 640, 64), torch.float32, DEVICE)
    dead = reference.history(q, k)[0, 0, 512] > death_limit(q, k, 1 / 8) + 1
    assert dead.sum() > 300
    poisoned = v.masked_fill(dead[:, None], torch.nan)  # zero times NaN is NaN, so any read shows
    with on_path(path):
        whole = selective_attention(q, k, v, skip=False)
        assert error(selective_attention(q, k, poisoned)[:, :, 512:], whole[:, :, 512:].double()) < 1e-6
        assert selective_attention(q, k, poisoned, skip=False)[:, :, 512:].isnan().all()


@given(seed=st.integers(0, 1000), size=st.floats(0.3, 3), kv_heads=st.sampled_from([1, 2, 4]))
def test_keys_past_the_limit_hold_no_weight_that_matters(seed, size, kv_heads):
    q, k, _ = (x.double() * size for x in normal(1, 4, 200, 16, kv_heads=kv_heads, seed=seed))
    dead = reference.history(q, k)[:, :, :-1] > death_limit(q.half(), k.half(), 1 / 4)
    assert (reference.weights(q, k) * dead).sum(-1).max() < 2**-16


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("path", PATHS)
def test_the_memory_loss_and_its_gradient(path):
    q, k, v = share_alive(0.2, (2, 2, 300, 64), torch.float32, DEVICE)
    d_held = torch.tensor([1.0, -2.0], device=DEVICE)

    def definition(q, k):
        return (1 - reference.history(q, k)[:, 0, :-1] / 16).relu().tril().sum((1, 2))

    with on_path(path):
        got = with_gradients(lambda q, k: selective(q, k, v, measure=True).held, (q, k), d_held)
    for pair in zip(got, with_gradients(definition, (q.double(), k.double()), d_held), strict=True):
        assert error(*pair) < 1e-3  # an F within rounding of 16 can fall on either side of the kink


@given(batch=st.integers(1, 64), queries=st.integers(1, 300_000), past=st.integers(0, 1_000_000))
def test_spans_cover_the_queries_in_linear_scratch(batch, queries, past):
    fused = pytest.importorskip("heedful.kernels.selective.fused")
    done = 0
    for span in fused.spans(batch, queries, past):
        rows = span.chunk * span.chunks
        assert span.first == done < queries
        assert span.width >= past + done + rows
        assert batch * rows * span.width <= 2 * fused.SCRATCH or rows == 128
        done += rows
    assert done >= queries
