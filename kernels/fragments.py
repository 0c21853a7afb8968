"""Float32 matrices that only kernels read: sums that many programs add to, and scratch.

They are stored as 16 × 8 fragments, in the order in which a warp holds a matmul's result. A tile then moves
between memory and registers in whole cache lines, without passing through shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.tiles import (
    PAD,
    head_and_block,
    head_of,
    kernel,
    load_rows,
    round_up,
    store_rows,
    strided,
    token_major,
    unit,
)


@triton.jit
def tile_at(Matrix: tl.tensor, row: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Pointers to M rows of a matrix that is N wide, in the order of `pack`."""
    index = tl.arange(0, M * N)
    inside = index // 128 % (M // 16) * (16 * N) + index // (8 * M) * 128 + index % 128
    return Matrix + tl.cast(row, tl.int64) * N + inside


@triton.jit
def pack(tile: tl.tensor) -> tl.tensor:
    """This moves no data if warps hold 16 rows each, of all columns or of half: it only renames registers."""
    M: tl.constexpr = tile.shape[0]
    N: tl.constexpr = tile.shape[1]
    return tile.reshape(M // 16, 2, 8, 2, N // 16, 4, 2).permute(4, 3, 0, 2, 5, 1, 6).reshape(M * N)


@triton.jit
def unpack(flat: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    return flat.reshape(N // 16, 2, M // 16, 8, 4, 2, 2).permute(2, 5, 3, 1, 0, 4, 6).reshape(M, N)


def new_sums(like: Tensor) -> Tensor:
    """Zeros [batch, heads, padded length, head_dim] for `add_tile`."""
    return like.new_zeros(*like.shape[:2], round_up(like.shape[2]), like.shape[3], dtype=torch.float32)


@triton.jit
def add_tile(Sums: tl.tuple, b: tl.tensor, h: tl.tensor, row: tl.tensor, tile: tl.tensor) -> None:
    tl.atomic_add(tile_at(head_of(Sums, b, h)[0], row, tile.shape[0], tile.shape[1]), pack(tile), sem="relaxed")


@kernel
def _drain(
    Sums: tl.tensor, Mass: tl.tensor, Pull: tl.tensor, Mean: tl.tuple, Out: tl.tuple, queries: int, scale: float,
    H: tl.constexpr, D: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    bh, m = head_and_block(queries)
    first, rows = bh.to(tl.int64) * unit(queries + 127) + m, m + tl.arange(0, BM)
    tile = unpack(tl.load(tile_at(Sums, first, BM, D)), BM, D)
    if Pull is not None:
        mean = load_rows(head_of(Mean, bh // H, bh % H), rows, queries, D)
        tile -= tl.load(Pull + first + tl.arange(0, BM))[:, None] * mean
    if Mass is not None:
        scale = (scale / tl.load(Mass + first + tl.arange(0, BM)))[:, None]
    store_rows(head_of(Out, bh // H, bh % H), rows, queries, tile * scale)


def drain(
    sums: Tensor, like: Tensor, scale: float, *, mass: Tensor | None = None, less: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """(sums - pull · mean) · scale / mass as an ordinary tensor, where `less` is (pull, mean).

    Mass and pull have a number for each padded row.
    """
    (batch, heads, length, head_dim), out = like.shape, token_major(like)
    pull, mean = (less[0], strided(less[1])) if less else (None, None)
    _drain[(batch * heads * round_up(length) // PAD,)](
        sums, mass, pull, mean, strided(out), length, scale, heads, head_dim, PAD, num_warps=8
    )
    return out
