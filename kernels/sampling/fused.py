"""The steps of `plain` in Triton. Between them the scores are padded to whole blocks."""

import torch
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode.early import await_previous
from heedful.kernels.sampling.blocks import BLOCK, all_blocks, block_kernel, launch, own_block, setting
from heedful.kernels.sampling.plain import Penalties, Settings
from heedful.kernels.sampling.search import keep_leading

__all__ = ["draw", "keep_leading", "shape"]


@block_kernel
def _penalise(
    Scores: tl.tensor, Peaks: tl.tensor, Logits: tl.tensor, Repetition: tl.tensor, Frequency: tl.tensor,
    Presence: tl.tensor, Rows: tl.tensor, Biases: tl.tensor, Written: tl.tensor, Early: tl.tensor, IsEnd: tl.tensor,
    STRIDE: tl.constexpr, TOKENS: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(EARLY)
    b, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < TOKENS
    scores = tl.load(Logits + b * STRIDE + tokens, inside, -float("inf"))
    if Rows is not None:
        repetition, frequency, presence = setting(Repetition), setting(Frequency), setting(Presence)
        at = tl.load(Rows + b) * TOKENS + tokens
        scores += tl.load(Biases + at, inside, 0.0)
        if (repetition != 1) | (frequency != 0) | (presence != 0):
            written = tl.load(Written + at, inside, 0.0)
            repeated = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
            scores = tl.where(written > 0, repeated, scores) - tl.floor(written) * frequency
            scores -= tl.where(written >= 1, presence, 0.0)
        if tl.load(Early + b) != 0:
            scores = tl.where(tl.load(IsEnd + tokens, inside, 0) != 0, -float("inf"), scores)
    tl.store(Scores + b * BLOCKS * BLOCK + tokens, scores)
    tl.store(Peaks + own_block(BLOCKS), tl.max(scores))


@block_kernel
def _temper(
    Scores: tl.tensor, Peaks: tl.tensor, Temperature: tl.tensor, BLOCKS: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_previous(EARLY)
    blocks, exists = all_blocks(BLOCKS)
    peak = tl.max(tl.load(Peaks + tl.program_id(0) * BLOCKS + blocks, exists, -float("inf")))
    Own = Scores + own_block(BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Own, tl.div_rn(tl.load(Own) - peak, setting(Temperature)))


@block_kernel
def _draw(
    Scores: tl.tensor, Peaks: tl.tensor, Ids: tl.tensor, Floor: tl.tensor, Noisy: tl.tensor, Salts: tl.tensor,
    Keys: tl.tensor, TOKENS: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each block's winner. Even among scores that are not numbers, it is a real token."""
    await_previous(EARLY)
    block, first = own_block(BLOCKS), tl.program_id(1) * BLOCK
    scores, tokens = tl.load(Scores + block * BLOCK + tl.arange(0, BLOCK)), first + tl.arange(0, BLOCK)
    bits = (tl.load(Salts + tokens, tokens < TOKENS, 0) * tl.load(Keys + tl.program_id(0))) >> 41
    uniform = (bits.to(tl.int32).to(tl.float32) + (2**22 + 0.5)) * 2.0**-23
    perturbed = scores - tl.log(-tl.log(uniform)) * setting(Noisy)
    peak, place = tl.max(tl.where(scores < setting(Floor), -float("inf"), perturbed), 0, return_indices=True)
    tl.store(Peaks + block, peak)
    tl.store(Ids + block, tl.minimum(first + place, TOKENS - 1))


def shape(logits: Tensor, settings: Settings, penalties: Penalties | None) -> Tensor:
    batch, tokens = logits.shape
    blocks = -(-tokens // BLOCK.value)
    scores, peaks = logits.new_empty(batch, blocks * BLOCK.value), logits.new_empty(batch, blocks)
    strengths, tables = (settings.repetition, settings.frequency, settings.presence), penalties or [None] * 5
    launch(_penalise, scores, peaks, logits, *strengths, *tables, logits.stride(0), tokens)
    launch(_temper, scores, peaks, settings.temperature)
    return scores


def draw(scores: Tensor, settings: Settings, salts: Tensor, keys: Tensor) -> Tensor:
    peaks = scores.new_empty(len(scores), scores.shape[1] // BLOCK.value)
    ids = peaks.new_empty(peaks.shape, dtype=torch.int64)
    launch(_draw, scores, peaks, ids, settings.floor, settings.noisy, salts, keys, len(salts))
    return ids.gather(1, peaks.argmax(1, keepdim=True))[:, 0]
