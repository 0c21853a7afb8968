"""What only selective attention does: skipping dead keys, and the memory loss."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from heedful.bench.cases import share_alive
from heedful.kernels.selective import reference
from heedful.kernels.selective.bound import death_limit, extremes
from heedful.kernels.selective.op import selective
from heedful.ops import selective_attention
from tests.kernels.harness import BAR, DEVICE, PATHS, error, limit_for, normal, on_path, with_gradients


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("path", PATHS)
def test_dead_keys_are_not_read_unless_skipping_is_off(path):
    q, k, v = share_alive(0.1, (1, 2, 640, 64), torch.float32, DEVICE)
    dead = reference.history(q, k)[0, 0, 512] > limit_for(q, k) + 1
    assert dead.sum() > 300
    poisoned = v.masked_fill(dead[:, None], torch.nan)  # zero times NaN is NaN, so any read shows
    with on_path(path):
        whole = selective_attention(q, k, v, skip=False)
        assert error(selective_attention(q, k, poisoned)[:, :, 512:], whole[:, :, 512:].double()) < 1e-6
        assert selective_attention(q, k, poisoned, skip=False)[:, :, 512:].isnan().all()


@given(seed=st.integers(0, 1000), size=st.floats(0.3, 3), kv_heads=st.sampled_from([1, 2, 4]))
def test_keys_past_the_limit_hold_no_weight_that_matters(seed, size, kv_heads):
    q, k, _ = (x.double() * size for x in normal(1, 4, 200, 16, kv_heads=kv_heads, seed=seed))
    dead = reference.history(q, k)[:, :, :-1] > limit_for(q.half(), k.half())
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


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("size", "cutoff", "dtype"), [(8, 10, torch.float32), (32, None, torch.bfloat16)], ids=str)
def test_a_selector_votes_in_the_place_of_head_0(path, size, cutoff, dtype):
    q, k, v = normal(2, 3, 420, 32, dtype, kv_heads=1)
    voter_q, voter_k = (x[:, 0] for x in share_alive(0.6, (2, 1, 420, size), dtype, DEVICE)[:2])
    tensors, d_out = (q, k, v, voter_q, voter_k), normal(2, 3, 420, 32, dtype, seed=1)[0]

    def ours(q, k, v, *selector):
        out, memory = selective_attention(q, k, v, selector=selector, cutoff=cutoff, return_memory=True)
        return out + memory.to(dtype)[:, None, None, None]

    def definition(q, k, v, *selector):
        f = reference.history(selector[0][:, None], selector[1][:, None])[:, 0, :-1]
        memory = (1 - f / (cutoff or 16)).relu().tril().sum((1, 2)) / (420 * 421 / 2)
        return reference.attention(q, k, v, selector, cutoff or torch.inf) + memory[:, None, None, None]

    with on_path(path):
        got = with_gradients(ours, tensors, d_out)
    for pair in zip(got, with_gradients(definition, [x.double() for x in tensors], d_out), strict=True):
        assert error(*pair) < max(BAR[dtype], 1e-3)  # an F within rounding of the cut-off can fall on either side


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("skip", [True, False])
def test_a_cut_off_holds_however_the_queries_are_cut(path, skip):
    q, k, v = share_alive(0.5, (1, 2, 400, 64), torch.float32, DEVICE)
    q[:, 0, 250:, 0] = -4  # the keys that were voted down go quiet, and the others' turn comes
    truth = reference.attention(q.double(), k.double(), v.double(), cutoff=0.5)
    assert error(reference.attention(q.double(), k.double(), v.double()), truth) > 0.01
    with on_path(path):
        _, history = selective_attention(*(x[:, :, :301] for x in (q, k, v)), cutoff=0.5, return_history=True)
        rest = selective_attention(q[:, :, 301:], k, v, history=history, cutoff=0.5, skip=skip)
        assert error(selective_attention(q, k, v, cutoff=0.5, skip=skip), truth) < 1e-4
    assert error(rest, truth[:, :, 301:]) < 1e-4


@pytest.mark.parametrize("path", PATHS)
def test_a_key_within_rounding_of_the_cut_off_gets_a_bounded_gradient(path):
    """The first query's vote takes key 1 to within a few ulps of the cut-off, and the second wants only that key."""
    votes, ulps = torch.cartesian_prod(torch.arange(1.0, 13) / 8, torch.arange(-1.0, 2)).to(DEVICE).T
    q, k, v = normal(len(votes), 1, 5, 16)
    q, k[:, :, 1] = q[:, :, 3:], 8 * q[:, :, 4]
    voter_q, voter_k, history = q.new_zeros(len(q), 2, 32), q.new_zeros(len(q), 5, 32), q.new_zeros(len(q), 3)
    voter_q[:, 0, 0], voter_k[:, 1, 0], history[:, 1] = 1, votes, 0.9 - votes * 32**-0.5 + ulps * 6e-8
    call = partial(selective_attention, history=history, selector=(voter_q, voter_k), cutoff=0.9)
    with on_path(path):
        *_, dv = with_gradients(call, (q, k, v), torch.ones_like(q))
    assert dv.abs().max() <= 2.001  # two rows, whose weights are at most 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": 0}, "cutoff must be above 0"),
        ({"cutoff": torch.nan}, "cutoff must be above 0"),
        ({"selector": (torch.zeros(1, 8, 4), torch.zeros(1, 7, 4))}, r"pair \[1, 8, size\] and \[1, 8, size\]"),
        ({"selector": (torch.zeros(1, 8, 200), torch.zeros(1, 8, 200))}, "at most 128"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        selective_attention(*normal(1, 2, 8, 16), **options)


@settings(max_examples=10)
@given(past=st.integers(0, 200), queries=st.integers(1, 200), kv_heads=st.sampled_from([1, 2]), votes=st.booleans())
def test_both_paths_find_the_same_extremes_and_limit(past, queries, kv_heads, votes):
    fused = pytest.importorskip("heedful.kernels.selective.extremes")
    q, k, _ = normal(2, 2, past + queries, 16, kv_heads=kv_heads)
    inputs = q[:, :, past:], k, torch.full((2, past + queries), float(votes), device=DEVICE)
    found = extremes(*inputs)
    torch.testing.assert_close(fused.extremes(*inputs), found)
    for cutoff in None, 20.0:
        rest = 0.25, past + queries, q.dtype, cutoff
        torch.testing.assert_close(fused.death_limit(found, *rest), death_limit(found, *rest))
