"""What the Triton kernels share: addressing heads and rows, matmuls, and scans as matmuls.

Kernels take lengths at run time and never specialise on them, so a new length compiles nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.launch import Kernel

LOG2E = tl.constexpr(math.log2(math.e))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PAD = 128  # buffers are padded to this many rows, which every tile size divides
LENGTHS = (  # kernel arguments that change from call to call
    "queries", "past", "chunk", "chunks", "width", "stride", "stretch", "whole", "lag", "layer",
    "splits", "batch",
)  # fmt: skip
ROOMY = 200 * 1024  # bytes of shared memory from which a card takes the tiles that were tuned on Hopper
SPLIT = 2048  # the fewest cached keys that are worth a program of their own


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    heads: int = 1  # that a program takes at once
    registers: int | None = None  # a cap, so that more programs fit on a processor

    @property
    def options(self) -> dict[str, int | None]:
        sizes = {"BM": self.rows, "BN": self.keys}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


@functools.cache
def card(device: torch.device) -> tuple[int, int]:
    """Its processors, and each one's bytes of shared memory. A CPU stands in for the interpreter."""
    if device.type != "cuda":
        return 2, ROOMY
    found = torch.cuda.get_device_properties(device)
    return found.multi_processor_count, found.shared_memory_per_multiprocessor


def processors(x: Tensor) -> int:
    return card(x.device)[0]


def tiling_for(tilings: dict[int, Tiling], *inputs: Tensor) -> Tiling:
    """Choose by the bytes in the widest row: wider rows need smaller tiles to fit registers and shared memory.

    Float32 matmuls keep their operands twice. A card with less shared memory takes the next entry, if there is one.
    """
    size = max(64, *(x.shape[3] for x in inputs)) * inputs[0].itemsize
    if inputs[0].itemsize == 4:
        size = 512
    return tilings[min(size * (1 if card(inputs[0].device)[1] >= ROOMY else 2), max(tilings))]


def splits_for(programs: int, past: int) -> int:
    """Into how many parts to cut a long cache, so that a few rows still fill the chip."""
    return max(1, min(768 // programs, past // SPLIT))


def kernel(function: Callable[..., None]) -> Kernel:
    """`triton.jit` for a kernel that is launched."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return Kernel(triton.jit(function, do_not_specialize=[name for name in names if name in LENGTHS]))


def round_up(n: int, step: int = PAD) -> int:
    return (n + step - 1) // step * step


def tile_size(n: int) -> int:
    """The smallest side of a matmul's tile that holds n: a power of two, and at least 16."""
    return max(16, 1 << (n - 1).bit_length())


def widened(x: Tensor) -> Tensor:
    """x with its heads padded to a tile. The zeros change no dot product."""
    extra = tile_size(x.shape[3]) - x.shape[3]
    return torch.nn.functional.pad(x, (0, extra)) if extra else x


def narrowed(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[3] == like.shape[3] else x[..., : like.shape[3]]


def aligned(x: Tensor) -> Tensor:
    """x itself if each of its rows is contiguous and aligned, as in a slice of a fused projection, or else a copy."""
    _, batch, head, row = strided(x)
    if x.stride(3) == 1 and (x.data_ptr() | batch | head | row) % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    """An aligned [batch, heads, length, …] tensor as one kernel argument."""
    size, stride = x.shape, x.stride()
    return x, stride[0] * (size[0] > 1), stride[1] * (size[1] > 1), stride[2] * (size[2] > 1)


def token_major(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor like x, laid out so that joining its heads copies nothing."""
    _, heads, length, head_dim = x.shape
    return x.new_empty_strided(x.shape, (length * heads * head_dim, head_dim, heads * head_dim, 1), dtype=dtype)


@triton.jit
def head_of(X: tl.tuple, b: tl.tensor, h: tl.tensor) -> tl.tuple:
    """One head of a `strided` tensor, as (pointer, stride between rows)."""
    return X[0] + tl.cast(b, tl.int64) * X[1] + tl.cast(h, tl.int64) * X[2], X[3]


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
def scan(x: tl.tensor, ones: tl.tensor, acc: tl.tensor, PARTS: tl.constexpr, DOWN: tl.constexpr = False) -> tl.tensor:
    """acc + x @ ones, or ones @ x to go DOWN the columns: a running sum on the tensor cores.

    x goes in as PARTS bfloat16 terms, each good for 8 bits. Float16 would overflow votes and flush demands to zero.
    """
    for LEFT in tl.static_range(PARTS - 1, -1, -1):
        part = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True) if LEFT else x  # the top 16 bits
        x -= part
        acc = tl.dot(ones, part.to(tl.bfloat16), acc) if DOWN else tl.dot(part.to(tl.bfloat16), ones, acc)
    return acc


@triton.jit
def softmax_step(s: tl.tensor, top: tl.tensor, mass: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """One tile of an online softmax: its weights, the factor for earlier sums, and the new maximum and mass."""
    new_top = tl.maximum(top, tl.max(s, 1))
    p = tl.exp2((s - new_top[:, None]) * (scale * LOG2E))  # subtract first, or huge logits overflow by rounding
    shrink = tl.exp2((top - new_top) * (scale * LOG2E))
    return p, shrink, new_top, mass * shrink + tl.sum(p, 1)


@triton.jit
def head_and_block(length: tl.tensor) -> tl.tuple:
    """For a grid with a program for every PAD rows of every head: its batch × heads index, and its first row."""
    blocks = tl.cdiv(length, 128)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * 128


@triton.jit
def unit(n: tl.tensor) -> tl.tensor:
    """Tells the compiler that n is a multiple of PAD, so that it keeps its wide loads."""
    return n // 128 * 128
