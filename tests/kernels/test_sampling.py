"""The sampling kernels against their definition, and against the steps in PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from heedful.kernels.sampling import fused
from heedful.kernels.sampling.blocks import BLOCK
from heedful.kernels.sampling.plain import Settings
from heedful.serve.engine.graphs import Graph
from heedful.serve.engine.options import Options
from heedful.serve.engine.sampling import Level, Sampler, level_of, noise_key
from tests.kernels.harness import DEVICE, on_path

ROUNDING = 1e-6  # of a row's weight
MIXED = [
    {},
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.6, "min_p": 0.5},
    {"temperature": 2.0, "typical_p": 0.4, "top_k": 3000, "min_p": 0.01},
    {"repetition_penalty": 1.7, "frequency_penalty": 0.5, "presence_penalty": -1.0, "logit_bias": {7: 9, 1: 100}},
]


def kept(logits, top_k, top_p):
    """One row's scores after `shape`, and which of them the kernels keep."""
    row = Settings(*torch.ones(1, len(Settings._fields), device=DEVICE).T[..., None])
    row.top_k.fill_(top_k), row.top_p.fill_(top_p)
    scores = fused.shape(logits[None].to(DEVICE), row, None)
    found = fused.keep_leading(scores.clone(), scores, row.top_p, row.top_k)
    return scores[0].cpu(), found[0].cpu() > -torch.inf


def assert_cut_as_by_a_stable_sort(logits, top_k, top_p):
    scores, found = kept(logits, top_k, top_p)
    ordered, order = scores.double().sort(descending=True, stable=True)
    p = ordered[: min(top_k, int(ordered.isfinite().sum()))].softmax(0)
    least, most = (max(1, int((p.cumsum(0) - p < top_p + slack).sum())) for slack in (-ROUNDING, ROUNDING))
    assert least <= found.sum() <= most and found[order[: found.sum()]].all()


@settings(max_examples=20)
@given(
    tokens=st.sampled_from([1, 37, BLOCK.value, BLOCK.value + 500]),
    spread=st.sampled_from([1e-30, 0.1, 3.0, 1e36]),
    levels=st.sampled_from([0, 2, 1e6]),
    top_k=st.sampled_from([1, 2, 50, 4200, 2**40]),
    top_p=st.sampled_from([1e-30, 2]) | st.floats(0.01, 0.9999),
    seed=st.integers(0, 99),
)
@example(tokens=2 * BLOCK.value + 9, spread=1.0, levels=0, top_k=8195, top_p=0.75, seed=0)
@example(tokens=2 * BLOCK.value + 9, spread=3.0, levels=1e6, top_k=2**40, top_p=0.95, seed=0)
def test_the_search_keeps_what_a_stable_sort_keeps(tokens, spread, levels, top_k, top_p, seed):
    logits = (torch.randn(tokens, generator=torch.Generator().manual_seed(seed)) * levels).round() / (levels or 1)
    logits[1::7] = -torch.inf
    assert_cut_as_by_a_stable_sort(logits * spread, top_k, top_p)


def sampler_on(path, options, tokens):
    with on_path(path):
        sampler = Sampler(len(options), tokens, [1], torch.device(DEVICE))
    for row, fields in enumerate(options):
        sampler.begin(row, Options(**fields), range(0, tokens, 2), [7, 7, 9])
    return sampler


def step_of(count, tokens, position):
    """Logits, three of them padding, and the rows, keys and early flags."""
    logits = torch.randn(count, tokens + 3, generator=torch.Generator().manual_seed(position)) * 2
    batch = [range(count), [noise_key(row, position) for row in range(count)], [position % 2 == 0] * count]
    return logits.to(DEVICE), torch.tensor(batch, device=DEVICE)


def test_a_mixed_batch_draws_what_pytorch_draws_and_what_each_row_draws_alone():
    tokens = BLOCK.value + 77
    ours, alone, theirs = (sampler_on(path, MIXED, tokens) for path in ("triton", "triton", "pytorch"))
    for position in range(2):
        logits, batch = step_of(len(MIXED), tokens, position)
        expected = theirs.choose(logits, *batch, Level.EVERYTHING)[0].tolist()
        assert ours.choose(logits, *batch, Level.EVERYTHING)[0].tolist() == expected
        for row, fields in enumerate(MIXED):
            level = max(level_of(Options(**fields)), Level.DRAW)
            assert alone.choose(logits[row, None], *batch[:, row, None], level)[0] == expected[row]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_a_real_token_and_say_so(value):
    logits, batch = step_of(1, 50, 0)
    ids, chosen = sampler_on("triton", MIXED[3:4], 50).choose(logits.fill_(value), *batch, Level.FILTER)
    assert 0 <= ids < 50 and chosen[0, 0, 1].isnan()


@pytest.mark.parametrize("level", Level)
def test_a_row_that_only_pads_a_graph_gives_a_real_token(level):
    """It never began, so its settings leave no token in, and yet its choice is fed to the next step."""
    with on_path("triton"):
        sampler = Sampler(1, 50, [1], torch.device(DEVICE))
    logits, batch = step_of(1, 50, 0)
    assert 0 <= sampler.choose(logits, *batch.zero_(), level)[0] < 50


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8192, 49_152, 151_665])
def test_a_graph_over_a_real_vocabulary_draws_what_a_sort_draws(tokens):
    options = MIXED * 13
    ours, theirs = (sampler_on(path, options, tokens) for path in ("triton", "pytorch"))
    logits, batch = step_of(len(options), tokens, 0)
    sampler_on("triton", options, tokens).choose(logits, *batch, Level.EVERYTHING)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = Graph(lambda given: ours.choose(logits, *given, Level.EVERYTHING)[0], batch, None)
        same = []
        for position in range(10):
            new, given = step_of(len(options), tokens, position)
            expected = theirs.choose(logits.copy_(new), *given, Level.EVERYTHING)[0]
            same += (graph(given.cpu().numpy()) == expected).tolist()
        assert np.mean(same) > 0.997  # one may meet a near tie
        for levels, top_k, top_p in (1e6, 2**40, 0.95), (1e6, 40_000, 0.5), (2, 999, 0.9), (0, 30_001, 0.7):
            assert_cut_as_by_a_stable_sort((logits[0, :tokens] * levels).round() / (levels or 1), top_k, top_p)
