"""Where a chunk lies in the pool. The kernels read that from the device, so one CUDA graph serves any prompt."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.storage import Storage
from heedful.kernels.tiles import tile_size


class Chunk(NamedTuple):
    table: Tensor  # [layers, rows, most pages], int32
    evicted: Tensor  # [layers, rows]
    span: Tensor  # [3]: the row, the first position, and how many of the tokens are real. The rest are padding


def shape_of(storage: Storage, chunk: Chunk) -> dict[str, int]:
    (_, kv_heads, head_dim, _), heads = storage.keys.shape, storage.logits.shape[1]
    rows, width = chunk.table.shape[1:]
    return {"width": width, "H": heads, "KV_HEADS": kv_heads, "D": head_dim, "BD": tile_size(head_dim), "ROWS": rows}


@triton.jit
def locate(Where: tl.tuple, layer: int, width: int, ROWS: tl.constexpr) -> tl.tuple:
    """The layer's list of pages, its slots before the chunk, and the chunk's first position and real tokens."""
    Table, Evicted, Span = Where
    row, start = layer * ROWS + tl.load(Span), tl.load(Span + 1).to(tl.int32)
    return Table + row * width, start - tl.load(Evicted + row).to(tl.int32), start, tl.load(Span + 2).to(tl.int32)
