"""Each row's dot product of the output and its gradient, which both backward passes start from."""

import torch
import triton.language as tl
from torch import Tensor

from heedful.kernels.tiles import PAD, head_and_block, head_of, kernel, load_rows, round_up, strided, unit


@kernel
def _dots(
    A: tl.tuple, B: tl.tuple, Rest: tl.tuple, Out: tl.tensor, queries: int, H: tl.constexpr, D: tl.constexpr
) -> None:
    bh, m = head_and_block(queries)
    rows = m + tl.arange(0, 128)
    a = load_rows(head_of(A, bh // H, bh % H), rows, queries, D).to(tl.float32)
    b = load_rows(head_of(B, bh // H, bh % H), rows, queries, D).to(tl.float32)
    if Rest is not None:
        b += load_rows(head_of(Rest, bh // H, bh % H), rows, queries, D)
    tl.store(Out + bh.to(tl.int64) * unit(queries + 127) + rows, tl.sum(a * b, 1))


def row_dots(a: Tensor, b: Tensor, rest: Tensor | None = None) -> Tensor:
    """The float32 dot product of each row of a with that of b + rest: [batch, heads, padded length]."""
    batch, heads, length, head_dim = a.shape
    out = a.new_empty(batch, heads, round_up(length), dtype=torch.float32)
    more = None if rest is None else strided(rest)
    _dots[(out.numel() // PAD,)](strided(a), strided(b), more, out, length, heads, head_dim)
    return out
