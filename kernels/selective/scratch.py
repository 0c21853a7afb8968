"""The scratch matrices that carry F, and its gradient, between the selective kernels.

They are float32, because a key can be voted down to F = 100 and then wanted, and every head reads them.
To make that cheap they are stored as 16 × 8 fragments, in the order in which a warp holds a matmul's result.
A tile then moves between memory and registers in whole cache lines, without passing through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def tile_at(
    Matrix: tl.tensor, row: tl.tensor, column: tl.tensor, columns: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Pointers to the M × N tile at (row, column), in the order of `pack`."""
    index = tl.arange(0, M * N)
    fragment = index // 128
    inside = fragment % (M // 16) * (16 * columns) + fragment // (M // 16) * 128 + index % 128
    return Matrix + tl.cast(row, tl.int64) * columns + column * 16 + inside


@triton.jit
def pack(tile: tl.tensor) -> tl.tensor:
    """With a warp for every 16 rows this moves no data: it only renames registers."""
    M: tl.constexpr = tile.shape[0]
    N: tl.constexpr = tile.shape[1]
    return tile.reshape(M // 16, 2, 8, N // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(M * N)


@triton.jit
def unpack(flat: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    return flat.reshape(N // 8, M // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(M, N)
