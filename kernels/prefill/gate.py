"""SwiGLU's gate in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.tiles import kernel

BLOCK = tl.constexpr(1024)


@kernel
def _gate(X: tl.tensor, Out: tl.tensor, N: tl.constexpr) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, value = tl.load(X + row * 2 * N + n, n < N).to(tl.float32), tl.load(X + (row * 2 + 1) * N + n, n < N)
    tl.store(Out + row * N + n, gate * tl.sigmoid(gate) * value, n < N)


def swiglu(x: Tensor) -> Tensor:
    """For x [tokens, 2 × hidden], whose first half is the gate."""
    out = x.new_empty(len(x), x.shape[1] // 2)
    _gate[len(x), triton.cdiv(out.shape[1], BLOCK.value)](x, out, out.shape[1])
    return out
