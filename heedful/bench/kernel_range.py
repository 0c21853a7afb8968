"""The operators on a GPU, away from the headline shape: other shapes, short and long inputs, and memory."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from heedful.bench import cases
from heedful.bench.cases import Inputs
from heedful.bench.kernels import Attention, graphed, milliseconds, one_call, softmax, timed
from heedful.kernels.dilution.reference import EPS
from heedful.kernels.softmax import causal_logits
from heedful.ops import dilution_attention, selective_attention

OPERATORS: dict[str, Attention] = {"selective": selective_attention, "dilution": dilution_attention}


class Shape(NamedTuple):
    batch: int = 2
    heads: int = 12
    kv_heads: int = 12
    queries: int = 16384
    past: int = 0
    head_dim: int = 64
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, device: torch.device) -> Inputs:
        """With all keys alive."""
        size = self.batch, self.heads, self.past + self.queries, self.head_dim
        q, k, v = cases.share_alive(1, size, self.dtype, device)
        return q[:, :, self.past :].contiguous(), k[:, : self.kv_heads].contiguous(), v[:, : self.kv_heads].contiguous()

    def operators(self, device: torch.device) -> list[Attention]:
        votes = torch.zeros(self.batch, self.past, device=device)
        demand = torch.ones(self.batch, self.heads, self.past, device=device)
        return [partial(selective_attention, history=votes), partial(dilution_attention, history=demand)]


SHAPES = {
    "headline": Shape(),
    "length 10,007": Shape(queries=10_007),
    "batch 1, length 23,456": Shape(batch=1, queries=23_456),
    "batch 16, length 7,000": Shape(batch=16, queries=7000),
    "batch 64, length 3,000": Shape(batch=64, queries=3000),
    "head size 32": Shape(head_dim=32),
    "head size 96": Shape(head_dim=96),
    "head size 128": Shape(head_dim=128),
    "9 heads on 3": Shape(heads=9, kv_heads=3),
    "32 heads on 8, size 128": Shape(batch=1, heads=32, kv_heads=8, head_dim=128),
    "float16": Shape(dtype=torch.float16),
    "2,048 queries on 128K": Shape(batch=1, queries=2048, past=131_072),
    "200 queries on 128K": Shape(batch=1, queries=200, past=131_072),
}


def shapes(device: torch.device) -> None:
    print(f"\n{'× cuDNN, forward / with backward':34}{'cuDNN ms':>15}{'all keys alive':>17}{'dilution':>15}")
    for name, shape in SHAPES.items():
        inputs = shape.inputs(device)
        peer, *ours = (
            [milliseconds(attention, inputs, backward, samples=3) for backward in (False, True)]
            for attention in (softmax, *shape.operators(device))
        )
        ratios = "".join(f"{times[0] / peer[0]:10.2f} /{times[1] / peer[1]:5.2f}" for times in ours)
        print(f"{name:34}{peer[0]:7.2f} /{peer[1]:6.2f}{ratios}", flush=True)
    print("target: none above 1.5 times the headline's multiple")


def short(device: torch.device) -> None:
    print("\n2,048 tokens with backward, ms (targets: graph 0.48 and 0.55, eager 0.98 and 0.87)")
    inputs = Shape(queries=2048).inputs(device)
    for name, attention in {"cuDNN": softmax, **OPERATORS}.items():
        call = one_call(attention, inputs, backward=True)
        eager = timed(call, device, samples=15, calls=20)
        print(f"{name:12}graph {graphed(call, device, calls=20):.2f}   eager {eager:.2f}", flush=True)


def long(device: torch.device, trained: Sequence[Inputs]) -> None:
    ours = mean(milliseconds(selective_attention, x, False, samples=3, calls=1) for x in trained)
    peer = milliseconds(softmax, trained[0], False, samples=3, calls=1)
    print(f"\nselective, trained, forward at 128K: {ours:.1f} ms, {ours / peer:.2f} × cuDNN (target 0.3)", flush=True)


def memory(device: torch.device) -> None:
    print("\nGiB beyond the inputs, with backward (targets: 0.65 and 0.9)")
    for name, attention in OPERATORS.items():
        print(f"{name:12}{_peak(one_call(attention, Shape().inputs(device), backward=True), device)[0]:.2f}")


def million(device: torch.device) -> None:
    print("\nforward at 1M tokens and batch 1: GiB beyond inputs and output (target 4), and the last row's error")
    inputs = cases.share_alive(0.01, (1, 12, 2**20, 64), torch.bfloat16, device)
    for name, attention in ("selective", selective_attention), ("dilution", dilution_attention):
        used, (out, history) = _peak(partial(attention, *inputs, return_history=True), device)
        truth = _last_row(name, *inputs, history)
        error = (out[:, :, -1:] - truth).norm() / truth.norm()
        print(f"{name:12}{used - out.nbytes / 2**30:.2f}   {error:.1e}", flush=True)


def _last_row(operator: str, q: Tensor, k: Tensor, v: Tensor, history: Tensor) -> Tensor:
    """By the definition, from the history after it."""
    logits = causal_logits(q[:, :, -1:].float(), k.float(), q.shape[3] ** -0.5)
    if operator == "selective":
        f = history[:, None, None] - pad(logits[:, :1, :, 1:-1].relu(), (1, 1))  # without the row's own votes
    else:
        f = (history[:, :, None] + EPS).log()
    return (logits - f).softmax(-1) @ v.float()


def _peak(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = call()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**30, result
