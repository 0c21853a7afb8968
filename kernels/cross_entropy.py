"""Cross-entropy and its gradient in one Triton kernel, which writes the gradient over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _row(
    Logits: tl.tensor, Targets: tl.tensor, Losses: tl.tensor, COLUMNS: tl.constexpr, VOCAB: tl.constexpr,
    BN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Logits += row * COLUMNS
    target = tl.load(Targets + row)
    top, total, wanted = float("-inf"), 0.0, 0.0
    for first in range(0, COLUMNS, BN):
        columns = first + tl.arange(0, BN)
        logits = tl.load(Logits + columns, columns < COLUMNS).to(tl.float32)
        logits = tl.where(columns < VOCAB, logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher))
        wanted += tl.sum(tl.where(columns == target, logits, 0.0))
        top = higher
    normaliser = top + tl.log(total)
    tl.store(Losses + row, normaliser - wanted)
    for first in range(0, COLUMNS, BN):  # the row is still in the L2 cache
        columns = first + tl.arange(0, BN)
        logits = tl.load(Logits + columns, columns < COLUMNS).to(tl.float32)
        gradient = tl.where(columns < VOCAB, tl.exp(logits - normaliser), 0.0) - (columns == target).to(tl.float32)
        tl.store(Logits + columns, gradient, columns < COLUMNS)


def overwrite_with_gradient(logits: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """Each row's loss. Contiguous logits [rows, columns] become its gradient; columns past `vocab_size` are padding."""
    rows, columns = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(triton.next_power_of_2(columns), 8192)
    with torch.cuda.device_of(logits):
        _row[(rows,)](logits, targets, losses, columns, vocab_size, block, num_warps=8)
    return losses
