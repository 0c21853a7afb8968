"""Sizes that only a GPU can check."""

from functools import partial

import pytest
import torch

from heedful.bench.cases import faint_votes, share_alive
from heedful.kernels.inputs import backend
from tests.kernels.harness import BAR, OPERATORS, assert_accurate, error, normal, on_path

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("operator", OPERATORS)]


def test_cuda_runs_the_triton_kernels(operator):
    assert backend(torch.device("cuda")) == "triton"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        OPERATORS[operator][0](*normal(1, 2, 300, 64, torch.bfloat16))
        torch.cuda.synchronize()
    assert {"selective": "tally", "dilution": "normalise"}[operator] in {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", BAR, ids=str)
@pytest.mark.parametrize("share", [0.1, 1, "faint"])
def test_thousands_of_positions(operator, dtype, share):
    case = faint_votes if share == "faint" else partial(share_alive, share)
    assert_accurate(operator, *case((1, 2, 5003, 64), dtype, "cuda"))


def test_float16_stays_finite_and_close_on_long_inputs(operator):
    """F passes 65,504, and demands fall below 1e-9."""
    q, k, v = normal(1, 2, 50_000, 64, torch.float16)
    public, q = OPERATORS[operator][0], q * 6
    with on_path("pytorch"):
        truth = public(q.double(), k.double(), v.double())
    assert error(public(q, k, v), truth) < 5e-3


def test_offsets_beyond_32_bits(operator):
    """The last rows of the last sequence, in a cache of over 2^31 elements."""
    public, past = OPERATORS[operator][0], 400_000
    k = torch.randn(4, 16, past + 8, 128, dtype=torch.bfloat16, device="cuda")
    q = torch.randn_like(k[:, :, :8])
    history = torch.rand((4, past) if operator == "selective" else (4, 16, past), device="cuda")
    out, after = public(q, k, k, history=history, return_history=True)
    with on_path("pytorch"):
        last = k[-1:].float()
        truth, true_after = public(q[-1:].float(), last, last, history=history[-1:], return_history=True)
    assert error(out[-1:], truth.double()) < 5e-3
    assert error(after[-1:], true_after.double()) < 1e-4


def test_the_forward_pass_needs_memory_linear_in_length(operator):
    q, k, v = share_alive(0.01, (1, 2, 131_072, 64), torch.bfloat16, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    OPERATORS[operator][0](q, k, v)
    assert torch.cuda.max_memory_allocated() - before < 2**30  # a square float32 matrix would take 64 GiB
