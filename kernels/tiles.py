"""What the Triton kernels share: addressing heads and rows, matmuls, and scans as matmuls.

Kernels take lengths at run time and never specialise on them, so a new length compiles nothing.
They keep logits in raw units, q·k, and scale them only inside the exponential.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2E = tl.constexpr(math.log2(math.e))
PAD = 128  # buffers are padded to this many rows, which every tile size divides
LENGTHS = ("queries", "past", "first", "chunk", "chunks", "width", "layer", "splits", "batch")


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"BM": self.rows, "BN": self.keys, "num_warps": self.warps, "num_stages": self.stages}


def tiling_for(tilings: dict[int, Tiling], q: Tensor) -> Tiling:
    """Choose by the bytes in a row of q: wider rows need smaller tiles to fit registers and shared memory."""
    return tilings[max(q.shape[3], 64) * q.itemsize]


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that is launched."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in names if name in LENGTHS])


def round_up(n: int, step: int = PAD) -> int:
    return -(-n // step) * step


def tile_size(n: int) -> int:
    """The smallest side of a matmul's tile that holds n: a power of two, and at least 16."""
    return max(16, 1 << (n - 1).bit_length())


def widened(x: Tensor) -> Tensor:
    """x with its heads padded to a tile. The zeros change no dot product."""
    extra = tile_size(x.shape[3]) - x.shape[3]
    return torch.nn.functional.pad(x, (0, extra)) if extra else x


def aligned(x: Tensor) -> Tensor:
    """x itself if each of its rows is contiguous and aligned, as in a slice of a fused projection, or else a copy."""
    if x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(stride % 16 == 0 for stride in strided(x)[1:]):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor) -> tuple[Any, ...]:
    """An aligned [batch, heads, length, head_dim] tensor as one kernel argument."""
    return x, *(stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False))


def token_major(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor like x, laid out so that joining its heads copies nothing."""
    batch, heads, length, head_dim = x.shape
    return x.new_empty(batch, length, heads, head_dim, dtype=dtype).transpose(1, 2)


@triton.jit
def head_of(X: tl.tuple, b: tl.tensor, h: tl.tensor) -> tl.tuple:
    """One head of a `strided` tensor, as (pointer, stride between rows)."""
    return X[0] + b.to(tl.int64) * X[1] + h.to(tl.int64) * X[2], X[3]


@triton.jit
def row_pointers(head: tl.tuple, rows: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return head[0] + rows.to(tl.int64)[:, None] * head[1] + tl.arange(0, D)[None, :]


@triton.jit
def load_rows(head: tl.tuple, rows: tl.tensor, length: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last one. Callers give them no weight."""
    return tl.load(row_pointers(head, tl.minimum(rows, length - 1), D))


@triton.jit
def store_rows(head: tl.tuple, rows: tl.tensor, length: tl.tensor, tile: tl.tensor) -> None:
    tl.store(row_pointers(head, rows, tile.shape[1]), tile, rows[:, None] < length)


@triton.jit
def add_rows(head: tl.tuple, rows: tl.tensor, length: tl.tensor, tile: tl.tensor) -> None:
    tl.atomic_add(row_pointers(head, rows, tile.shape[1]), tile, rows[:, None] < length, sem="relaxed")


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b, with `a` rounded to b's type. Float32 takes three tf32 products, which keep its precision."""
    if b.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="tf32x3")
    else:  # noqa: RET505 (Triton compiles only the branch that is taken)
        return tl.dot(a.to(b.dtype), b, acc)


@triton.jit
def triangle(N: tl.constexpr) -> tl.tensor:
    """For `scan`: sums the columns before each one. Its transpose sums the columns after."""
    index = tl.arange(0, N)
    return tl.where(index[:, None] < index[None, :], 1.0, 0.0).to(tl.bfloat16)


@triton.jit
def scan(x: tl.tensor, ones: tl.tensor, acc: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """acc + x @ ones: a running sum on the tensor cores.

    x goes in as PARTS bfloat16 terms, each good for 8 bits. Float16 would overflow votes and flush demands to zero.
    """
    for _ in tl.static_range(PARTS):
        part = x.to(tl.bfloat16)
        acc = tl.dot(part, ones, acc)
        x -= part.to(tl.float32)
    return acc


@triton.jit
def softmax_step(s: tl.tensor, top: tl.tensor, mass: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """One tile of an online softmax: its weights, the factor for earlier sums, and the new maximum and mass."""
    new_top = tl.maximum(top, tl.max(s, 1))
    p = tl.exp2((s - new_top[:, None]) * (scale * LOG2E))  # subtract first, or huge logits overflow by rounding
    shrink = tl.exp2((top - new_top) * (scale * LOG2E))
    return p, shrink, new_top, mass * shrink + tl.sum(p, 1)


@kernel
def _row_dots(A: tl.tuple, B: tl.tuple, Out: tl.tensor, queries: int, H: tl.constexpr, D: tl.constexpr) -> None:
    bh, rows = tl.program_id(0), tl.program_id(1) * 128 + tl.arange(0, 128)
    a = load_rows(head_of(A, bh // H, bh % H), rows, queries, D).to(tl.float32)
    b = load_rows(head_of(B, bh // H, bh % H), rows, queries, D).to(tl.float32)
    tl.store(Out + bh.to(tl.int64) * unit(queries + 127) + rows, tl.sum(a * b, 1))


def row_dots(a: Tensor, b: Tensor) -> Tensor:
    """The float32 dot product of each pair of rows: [batch, heads, padded length]."""
    batch, heads, length, head_dim = a.shape
    padded = round_up(length)
    out = a.new_empty(batch, heads, padded, dtype=torch.float32)
    _row_dots[batch * heads, padded // PAD](strided(a), strided(b), out, length, heads, head_dim)
    return out


@triton.jit
def unit(n: tl.tensor) -> tl.tensor:
    """Tells the compiler that n is a multiple of PAD, so that it keeps its wide loads."""
    return n // 128 * 128
