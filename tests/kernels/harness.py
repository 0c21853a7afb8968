"""Running an operator by each of its paths, and judging it against the float64 definition."""

import contextlib
from unittest import mock

import pytest
import torch

from heedful.kernels import inputs
from heedful.kernels.dilution import reference as dilution
from heedful.kernels.selective import reference as selective
from heedful.kernels.selective.bound import death_limit, extremes
from heedful.ops import dilution_attention, selective_attention

OPERATORS = {"selective": (selective_attention, selective), "dilution": (dilution_attention, dilution)}
BAR = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 5e-3}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Without a GPU, "triton" is the same kernels in Triton's interpreter.
PATHS = ["pytorch", pytest.param("triton", marks=pytest.mark.skipif(not inputs.HAS_TRITON, reason="needs Triton"))]


@contextlib.contextmanager
def on_path(path):
    with mock.patch.object(inputs, "backend", lambda device: path):
        yield


def normal(batch, heads, length, head_dim, dtype=torch.float32, kv_heads=None, seed=0):
    generator = torch.Generator().manual_seed(seed)
    sizes = heads, kv_heads or heads, kv_heads or heads
    return [torch.randn(batch, n, length, head_dim, generator=generator).to(DEVICE, dtype) for n in sizes]


def limit_for(q, k):
    history = torch.zeros(len(k), k.shape[2], device=k.device)
    return death_limit(extremes(q, k, history), q.shape[3] ** -0.5, k.shape[2], q.dtype)


def error(got, truth):
    """The relative error. Where the truth is all but zero, as for the gradient of one logit, the absolute one."""
    assert got.shape == truth.shape
    size = truth.norm().item()
    return (got.double() - truth).norm().item() / (size if size > 1e-5 else truth.numel() ** 0.5)


def with_gradients(function, tensors, d_out):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))]


def errors(function, definition, q, k, v):
    """By name, the error of the output and of each gradient."""
    d_out = normal(*q.shape, q.dtype, seed=99)[0]
    got = with_gradients(function, (q, k, v), d_out)
    assert all(x.dtype == q.dtype for x in got)
    truth = with_gradients(definition, (q.double(), k.double(), v.double()), d_out)
    return {name: error(*pair) for name, *pair in zip(("out", "dq", "dk", "dv"), got, truth, strict=True)}


def assert_accurate(operator, q, k, v, call=None):
    public, reference = OPERATORS[operator]
    found = errors(call or public, reference.attention, q, k, v)
    assert all(value <= BAR[q.dtype] for value in found.values()), found
