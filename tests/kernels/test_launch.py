"""A replayed pass launches what Triton's own path would, and gives the same results."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

pytest.importorskip("triton")

import triton
import triton.language as tl

import heedful.kernels.dilution.fused  # noqa: F401 (declares the custom operator)
from heedful.kernels import launch
from heedful.kernels.launch import RECORD_AT
from heedful.kernels.tiles import kernel
from heedful.ops import dilution_attention, selective_attention
from tests.kernels.conftest import INTERPRETED
from tests.kernels.fake_gpu import fake_gpu
from tests.kernels.harness import DEVICE, error, normal, on_path, with_gradients

on_fake_gpu = pytest.mark.skipif(not INTERPRETED, reason="the fake GPU stands on the interpreter")


@pytest.fixture(autouse=True)
def record_at_once(monkeypatch):
    monkeypatch.setattr(launch, "RECORD_AT", 1)
    launch.plan_for.cache_clear()
    yield
    launch.plan_for.cache_clear()


def plainly():
    return mock.patch.object(launch, "_is_watched", lambda: True)


def unpoisoned():
    """Poisoning would be recorded too, and keep scratch out of the pools."""
    names = "new_empty", "new_empty_strided"
    return mock.patch.multiple(torch.Tensor, **{name: getattr(torch._C.TensorBase, name) for name in names})


@kernel
def _probe(X, Pair, number, queries: int, A: tl.constexpr, B: tl.constexpr = 7):
    pass


def probe(x, y, number):
    _probe[len(x), 2](x[1:], (y, (x.stride(0), number)), number, len(x), A=number, num_warps=2 * x.itemsize)
    return x.new_empty(1)


@on_fake_gpu
def test_a_replay_launches_the_kernel_and_the_arguments_that_triton_would():
    """All cases share one cache, so any two with the same signature must need the same launch."""

    def cases():
        half = torch.zeros(128, dtype=torch.float16)
        xs = [half[:16], half[7:23], half[8:24], half[:32:2], half[:17], half[:1]]
        xs += half.bfloat16()[:16], half.float()[:16]
        numbers = 0, 1, True, 1.0, 16, 17, 2**31, 2**63, None
        return itertools.product(xs, (half[:16], half[1:17], None), numbers)

    replayed = launch.replayed(probe)
    with fake_gpu(interpret=False) as gpu:
        for arguments in cases():
            replayed(*arguments)
        for gpu.stream, arguments in enumerate(cases()):
            probe(*arguments)
            searches = gpu.searches
            replayed(*arguments)
            assert gpu.searches == searches
            assert gpu.launches[-1] == gpu.launches[-2]


def continued(q, k, v):
    history = k[:, 0, :-20, 0].float().abs()
    out, after = selective_attention(q[:, :, -20:], k, v, history=history, return_history=True)
    return torch.cat([q[:, :, :-20], out], 2) + after[:, None, :, None].to(q.dtype)


def with_selector(q, k, v):
    out, memory = selective_attention(q, k, v, selector=(q[:, 1], v[:, 0]), cutoff=5.0, return_memory=True)
    return out * memory[0]


def as_compiled(q, k, v):
    return torch.ops.heedful.dilution(q, k, v, None, 0.25, True)[0]


def split_cache(q, k, v):
    with torch.inference_mode():
        last = [
            selective_attention(q[:, :, -1:], k, v, history=k[:, 0, 1:, 0].abs()),
            dilution_attention(q[:, :, -1:], k, v, history=q[:, :, 1:, 0].abs()),
        ]
    return q * sum(last) + k + v


@pytest.mark.parametrize(
    ("attention", "length", "dtype", "kv_heads"),
    [
        (selective_attention, 40, torch.bfloat16, 2),
        (dilution_attention, 40, torch.bfloat16, 2),
        (dilution_attention, 40, torch.float16, 1),
        (continued, 40, torch.float32, 1),
        (with_selector, 40, torch.float16, 2),
        (as_compiled, 40, torch.float32, 2),
        (split_cache, 200, torch.bfloat16, 2),
    ],
)
@on_fake_gpu
def test_replays_give_the_same_results_on_new_tensors(attention, length, dtype, kv_heads, small_chunks):
    """The recorded call has one tensor as both k and v, and the replayed one has two."""
    first, second = (normal(1, 2, length, 16, dtype, kv_heads, seed) for seed in (0, 1))
    with on_path("triton"):
        with plainly():
            expected = with_gradients(attention, second, first[0])
        with fake_gpu(interpret=True) as gpu:
            with unpoisoned():
                with_gradients(attention, (first[0], first[1], first[1]), second[0])
            searches = gpu.searches
            got = with_gradients(attention, second, first[0])
    assert gpu.searches == searches == len(gpu.launches) / 2
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


OUTSIDE = torch.zeros(4)


@pytest.mark.parametrize(
    "step",
    [lambda x: x.sum().item(), lambda x: x + OUTSIDE, lambda x: x.sort(), lambda x: x.new_empty(2**27 + 1)],
    ids=["reads a value", "uses another tensor", "has two results", "takes much memory"],
)
@on_fake_gpu
def test_a_pass_that_does_not_suit_a_replay_runs_as_it_is(step):
    @launch.replayed
    def run(x):
        step(x)
        return probe(x, None, 0)

    with fake_gpu(interpret=False) as gpu, unpoisoned():
        for _ in range(3):
            run(torch.ones(4))
    assert gpu.searches == 3


@on_fake_gpu
def test_dispatch_modes_and_launch_hooks_see_every_step(monkeypatch):
    replayed, x = launch.replayed(probe), torch.ones(4)
    with fake_gpu(interpret=False) as gpu:
        replayed(x, None, 0)
        with FlopCounterMode(display=False):
            replayed(x, None, 0)
        monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
        replayed(x, None, 0)
    assert gpu.searches == 3


def inferred(attention, inputs, d_out):
    with torch.inference_mode():
        return [attention(*inputs)]


def compiled(attention, inputs, d_out):
    return with_gradients(torch.compile(attention, fullgraph=True, backend="aot_eager"), inputs, d_out)


def on_another_stream(attention, inputs, d_out):
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        return with_gradients(attention, inputs, d_out)


def graphed(attention, inputs, d_out):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_gradients(attention, inputs, d_out)
    graph.replay()
    torch.cuda.synchronize()
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("way", [with_gradients, inferred, compiled, on_another_stream, graphed])
@pytest.mark.parametrize("attention", [selective_attention, dilution_attention])
def test_calls_before_at_and_after_the_recorded_one_are_right_on_a_gpu(attention, way, monkeypatch):
    """Each has new tensors. The last ones must do without Triton's own path, and get poisoned memory."""
    monkeypatch.setattr(launch, "RECORD_AT", RECORD_AT)
    torch.compiler.reset()
    for call in range(RECORD_AT + 4):
        *inputs, d_out = torch.randn(4, 2, 12, 1300, 64, dtype=torch.bfloat16, device=DEVICE)
        with plainly():
            expected = (inferred if way is inferred else with_gradients)(attention, inputs, d_out)
        torch.cuda.synchronize()
        with unpoisoned() if call < RECORD_AT + 2 else mock.patch.object(launch.Kernel, "_launch", None):
            got = way(attention, inputs, d_out)
        torch.cuda.synchronize()
        errors = [error(ours, plain.double()) for ours, plain in zip(got, expected, strict=True)]
        assert all(value < 2e-3 for value in errors), (call, errors)
