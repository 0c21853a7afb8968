"""How the sampling kernels share a row of scores: a program for each block of tokens.

A row is padded to whole blocks with -inf. Its blocks are the same in any batch, and so is the order of every sum.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.early import early_launch
from heedful.kernels.sampling.plain import Settings

BLOCK = tl.constexpr(4096)
WARPS = tl.constexpr(8)
COLUMNS = tl.constexpr(len(Settings._fields))


def block_kernel(function: Callable[..., None]) -> Any:
    """One compilation serves every batch, wherever its vectors happen to start."""
    return triton.jit(function, do_not_specialize=["Rows", "Early", "Keys", "Limit", "turn", "counts"])


def launch(kernel: Any, scores: Tensor, *arguments: Any) -> None:
    """Run a kernel that takes the padded scores, these arguments, and then BLOCKS and EARLY."""
    blocks = scores.shape[1] // BLOCK.value
    kernel[len(scores), blocks](scores, *arguments, blocks, num_warps=WARPS.value, **early_launch(scores))


@triton.jit
def setting(Column: tl.tensor) -> tl.tensor:
    return tl.load(Column + tl.program_id(0) * COLUMNS)


@triton.jit
def own_block(BLOCKS: tl.constexpr) -> tl.tensor:
    """This program's place in a table [batch, BLOCKS]."""
    return tl.program_id(0) * BLOCKS + tl.program_id(1)


@triton.jit
def all_blocks(BLOCKS: tl.constexpr) -> tl.tuple:
    """The numbers of a row's blocks, padded to a power of two, and which of them exist."""
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    return blocks, blocks < BLOCKS
