"""Between pages and the plain tensors that the selective and dilution operators take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.attention import PAGE
from heedful.kernels.decode.storage import Storage
from heedful.kernels.prefill.chunk import Chunk, locate, shape_of
from heedful.kernels.tiles import kernel


@kernel
def _gather(
    K: tl.tensor, V: tl.tensor, Cache: tl.tuple, Where: tl.tuple, layer: int, width: int,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    Pages, before, _, _ = locate(Where, layer, width, ROWS)
    place, kv = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    block = tl.load(Pages + place).to(tl.int64) * KV_HEADS + kv
    slot, d = tl.arange(0, PAGE)[:, None], tl.arange(0, BD)[None, :]
    at, used = ((place.to(tl.int64) * PAGE + slot) * KV_HEADS + kv) * D + d, (place * PAGE + slot < before) & (d < D)
    tl.store(K + at, tl.load(Cache[0] + (block * D + d) * PAGE + slot, d < D), used)
    tl.store(V + at, tl.load(Cache[1] + (block * PAGE + slot) * D + d, d < D), used)


@kernel
def _move_history(
    Dense: tl.tensor, Paged: tl.tensor, Where: tl.tuple, layer: int, width: int, past: int,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, SELECTIVE: tl.constexpr, SAVE: tl.constexpr,
) -> None:  # fmt: skip
    """Out of the pages as the chunk's first query finds it, or into them as the query after its last will."""
    Pages, before, start, count = locate(Where, layer, width, ROWS)
    index, head = tl.program_id(0) * 16 * PAGE + tl.arange(0, 16 * PAGE), tl.program_id(1)
    used, channel = index < before + count * SAVE, (start + count * SAVE) % 2 if SELECTIVE else head
    Paged += (tl.load(Pages + index // PAGE, used, 0).to(tl.int64) * CHANNELS + channel) * PAGE + index % PAGE
    Dense += head.to(tl.int64) * past + index
    if SAVE:
        tl.store(Paged, tl.load(Dense, used), used)
    else:
        tl.store(Dense, tl.load(Paged, used), used)


def gather(past: int, tokens: int, storage: Storage, chunk: Chunk, layer: int) -> tuple[Tensor, Tensor]:
    """k and v [past + tokens, kv_heads, head_dim], of which the `past` cached slots are filled."""
    shape = shape_of(storage, chunk)
    k, v = (storage.keys.new_empty(past + tokens, shape["KV_HEADS"], shape["D"]) for _ in "kv")
    if past:
        _gather[(triton.cdiv(past, PAGE.value) * shape["KV_HEADS"],)](
            k, v, tuple(storage), tuple(chunk), layer, **shape
        )
    return k, v


def load_history(selective: bool, past: int, storage: Storage, chunk: Chunk, layer: int) -> Tensor | None:
    """Selective: [1, past]. Dilution: [1, heads, past]."""
    if not past:
        return None
    heads = () if selective else (storage.logits.shape[1],)
    history = torch.empty(1, *heads, past, dtype=torch.float32, device=storage.keys.device)
    _move(history, False, storage, chunk, layer)
    return history


def save_history(history: Tensor, storage: Storage, chunk: Chunk, layer: int) -> None:
    _move(history.contiguous(), True, storage, chunk, layer)


def _move(history: Tensor, save: bool, storage: Storage, chunk: Chunk, layer: int) -> None:
    (_, rows, width), slots = chunk.table.shape, history.shape[-1]
    _move_history[triton.cdiv(slots, 16 * PAGE.value), history.numel() // slots](
        history, storage.history, tuple(chunk), layer, width, slots, storage.history.shape[1], rows,
        history.ndim == 2, int(save),
    )  # fmt: skip
