"""Votes in Triton. Tiles here are keys by queries, so that a running sum is a matmul straight from registers."""

import triton
import triton.language as tl

from heedful.kernels.tiles import LOG2E, matmul, scan


@triton.jit
def on_edge(first: tl.tensor, last: tl.tensor, m: tl.tensor, BM: tl.constexpr, past: int, queries: int) -> tl.tensor:
    """Whether the tile of keys from `first` to `last` and rows from m on needs any mask. Most need none."""
    return (first == 0) | (last >= past + m) | (m + BM > queries)


@triton.jit
def ballot(key: tl.tensor, rows: tl.tensor, past: int, queries: int) -> tl.tuple:
    """(target, voter): a row votes on a key if target < voter. Padding casts none, and position 0 gets none."""
    return tl.where(key == 0, past + queries, key), tl.where(rows < queries, past + rows, 0)


@triton.jit
def cast_votes(
    k: tl.tensor, q: tl.tensor, key: tl.tensor, rows: tl.tensor, past: int, queries: int, edge: tl.tensor = True
) -> tl.tensor:
    votes = tl.maximum(matmul(k, tl.trans(q)), 0.0)
    if edge:
        target, voter = ballot(key, rows, past, queries)
        votes = tl.where(target[:, None] < voter[None, :], votes, 0.0)
    return votes


@triton.jit
def running_sums(x: tl.tensor, ones: tl.tensor, carry: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Running sums along the rows. F goes into an exponential, so it needs more bits than the inputs have."""
    return scan(x, ones, tl.zeros_like(x), 3 if k.dtype == tl.float32 else 2) + carry[:, None]


@triton.jit
def as_bias(f: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    """What F takes from a logit, in powers of two."""
    if cutoff is not None:
        f = tl.where(f > cutoff, float("inf"), f)
    return f * -LOG2E
