"""Copying pages within the pool, at the speed of memory and with no buffer."""

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.tiles import kernel

BLOCK = tl.constexpr(4096)


@kernel
def _copy(Part: tl.tensor, Pairs: tl.tensor, SIZE: tl.constexpr) -> None:
    Pair, at = Pairs + 2 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Part + tl.load(Pair + 1) * SIZE + at, tl.load(Part + tl.load(Pair) * SIZE + at, at < SIZE), at < SIZE)


def copy_pages(part: Tensor, pairs: Tensor) -> None:
    """For one tensor of a `Storage`, and int64 pairs [n, 2] of pages: from and to."""
    _copy[len(pairs), triton.cdiv(part.stride(0), BLOCK.value)](part, pairs, part.stride(0))
