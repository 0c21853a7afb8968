"""Paged decoding in Triton, for selective, dilution and softmax attention.

A program takes one key head of one sequence, with all its query heads, over a split of the pages. That way one
sequence fills the chip. A last kernel joins the splits. The grids depend on the batch alone, so a CUDA graph
can replay them at any length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from heedful.kernels.decode import storage as layout
from heedful.kernels.decode.early import await_previous, early_launch
from heedful.kernels.decode.storage import Storage
from heedful.kernels.dilution.passes import BOOST, EPS
from heedful.kernels.tiles import kernel, matmul, tile_size

PAGE = tl.constexpr(layout.PAGE)
LOWEST = tl.constexpr(-1e38)  # a finite start for a maximum, since a whole split can be dead
MIN_SPLITS, MAX_SPLITS = 8, 64
PROGRAMS = 4096  # in a grid, as far as the splits allow
OPTIONS = {"num_warps": 2, "STAGES": 3}


class Batch(NamedTuple):
    """Where the sequences of one step are. A row is a sequence's place in the tables."""

    table: Tensor  # [layers, rows, most pages], int32
    rows: Tensor  # [batch]
    positions: Tensor  # [batch]: of the new tokens
    sizes: Tensor  # [layers, batch]: slots in use, the new token's included
    watched: Tensor  # [batch]: whether to keep the sequence's logits


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    H: int
    KV_HEADS: int
    D: int
    CHANNELS: int
    ROWS: int  # of the table
    BD: int  # D and the query heads of a group, rounded up to tiles
    BG: int


def shape_of(storage: Storage, batch: Batch) -> dict[str, int]:
    (_, kv_heads, head_dim, _), heads = storage.keys.shape, storage.logits.shape[1]
    sizes = storage.history.shape[1], batch.table.shape[1], tile_size(head_dim), tile_size(heads // kv_heads)
    return Shape(heads, kv_heads, head_dim, *sizes)._asdict()


@triton.jit
def _split(size: tl.tensor, splits: int) -> tl.tuple:
    """Pages in all, and in one split."""
    pages = tl.cdiv(size.to(tl.int32), PAGE)
    return pages, tl.cdiv(pages, splits)


@triton.jit
def _values(Values: tl.tensor, block: tl.tensor, used: tl.tensor, D: tl.constexpr, BD: tl.constexpr) -> tl.tensor:
    slot, d = tl.arange(0, PAGE), tl.arange(0, BD)
    return tl.load(Values + (block * PAGE + slot[:, None]) * D + d[None, :], used[:, None] & (d < D)[None, :], 0.0)


@kernel
def scan_keys(
    Q: tl.tensor, Cache: tl.tuple, Where: tl.tuple, Top: tl.tensor, Mass: tl.tensor, Acc: tl.tensor,
    layer: int, width: int, bound: float, OPERATOR: tl.constexpr,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
    BD: tl.constexpr, BG: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax over a split. Dilution stops at the logits and their normaliser, and leaves V for later.

    The operator "selector" is selective attention whose votes are left to `voting`.
    """
    await_previous(EARLY)
    Keys, Values, History, Logits, _, _ = Cache
    Table, Rows, Positions, Sizes, Watched = Where
    kv, split, b, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    size = tl.load(Sizes + layer * tl.num_programs(2) + b).to(tl.int32)
    pages, share = _split(size, splits)
    if split * share < pages:
        g, d, slot = tl.arange(0, BG), tl.arange(0, BD), tl.arange(0, PAGE)
        h, real = kv * (H // KV_HEADS) + g, g < H // KV_HEADS
        q = tl.load(Q + (b * H + h[:, None]) * D + d[None, :], real[:, None] & (d < D)[None, :], 0.0)
        Pages, channel = Table + (layer * ROWS + tl.load(Rows + b)) * width, tl.load(Positions + b) % 2
        keep = real if OPERATOR == "dilution" else g < H // KV_HEADS * tl.minimum(tl.load(Watched + b), 1)
        top, mass, acc = tl.full([BG], LOWEST, tl.float32), tl.zeros([BG], tl.float32), tl.zeros([BG, BD], tl.float32)
        for n in tl.range(split * share, tl.minimum((split + 1) * share, pages), num_stages=STAGES):
            page, index = tl.load(Pages + n).to(tl.int64), slot + n * PAGE
            k = tl.load(Keys + ((page * KV_HEADS + kv) * D + d[:, None]) * PAGE + slot[None, :], (d < D)[:, None], 0.0)
            s = tl.where((index < size)[None, :], matmul(q, k) * D**-0.5, float("-inf"))
            if OPERATOR != "selector":
                tl.store(Logits + (page * H + h[:, None]) * PAGE + slot[None, :], s, keep[:, None])
            if OPERATOR == "selective" or OPERATOR == "selector":
                f = tl.load(History + (page * CHANNELS + channel) * PAGE + slot)
                if OPERATOR == "selective":
                    votes = tl.where(((index > 0) & (index < size - 1))[None, :], tl.maximum(s, 0.0), 0.0)
                    after = History + (page * CHANNELS + 1 - channel + h[:, None]) * PAGE + slot[None, :]
                    tl.store(after, f[None, :] + votes, (h == 0)[:, None])
                s = tl.where(((index >= size) | (f > bound))[None, :], float("-inf"), s - f[None, :])
            new_top = tl.maximum(top, tl.max(s, 1))
            p, shrink = tl.exp(s - new_top[:, None]), tl.exp(top - new_top)
            top, mass = new_top, mass * shrink + tl.sum(p, 1)
            if OPERATOR != "dilution":
                acc = matmul(p, _values(Values, page * KV_HEADS + kv, index < size, D, BD), acc * shrink[:, None])
        at = (b * H + h) * splits + split
        tl.store(Top + at, top, real)
        tl.store(Mass + at, mass, real)
        if OPERATOR != "dilution":
            tl.store(Acc + at[:, None] * BD + d[None, :], acc, real[:, None])


@kernel
def dilute(
    Cache: tl.tuple, Where: tl.tuple, Top: tl.tensor, Mass: tl.tensor, Shares: tl.tensor, Acc: tl.tensor,
    layer: int, width: int, SPLITS: tl.constexpr,
    H: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
    BD: tl.constexpr, BG: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """With the whole row's normaliser known, add its demand to the history, and sum V by the shares."""
    await_previous(EARLY)
    _, Values, History, Logits, _, _ = Cache
    Table, Rows, _, Sizes, _ = Where
    kv, split, b, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    size = tl.load(Sizes + layer * tl.num_programs(2) + b).to(tl.int32)
    pages, share = _split(size, splits)
    if split * share < pages:
        g, slot, others = tl.arange(0, BG), tl.arange(0, PAGE), tl.arange(0, SPLITS)
        h, real = kv * (H // KV_HEADS) + g, g < H // KV_HEADS
        every, ran = (b * H + h[:, None]) * splits + others[None, :], real[:, None] & (others * share < pages)[None, :]
        tops = tl.load(Top + every, ran, LOWEST)
        top = tl.max(tops, 1)
        norm = 1 / tl.maximum(tl.sum(tl.load(Mass + every, ran, 0.0) * tl.exp(tops - top[:, None]), 1), 1.0)
        Pages = Table + (layer * ROWS + tl.load(Rows + b)) * width
        total, acc = tl.zeros([BG, PAGE], tl.float32), tl.zeros([BG, BD], tl.float32)
        for n in tl.range(split * share, tl.minimum((split + 1) * share, pages), num_stages=STAGES):
            page, used = tl.load(Pages + n).to(tl.int64), slot + n * PAGE < size
            mask = real[:, None] & used[None, :]
            s = tl.load(Logits + (page * H + h[:, None]) * PAGE + slot[None, :], real[:, None], 0.0)
            Demand = History + (page * CHANNELS + h[:, None]) * PAGE + slot[None, :]
            p = tl.exp(s - top[:, None]) * norm[:, None]
            demand = tl.load(Demand, real[:, None], 0.0) + p
            tl.store(Demand, demand, real[:, None])
            shares = tl.where(mask, p / (demand + EPS), 0.0)
            total += shares
            acc = matmul(shares * BOOST, _values(Values, page * KV_HEADS + kv, used, D, BD), acc)
        at = (b * H + h) * splits + split
        tl.store(Shares + at, tl.sum(total, 1), real)
        tl.store(Acc + at[:, None] * BD + tl.arange(0, BD)[None, :], acc / BOOST, real[:, None])


@kernel
def join(
    Sizes: tl.tensor, Top: tl.tensor, Mass: tl.tensor, Acc: tl.tensor, Out: tl.tensor, layer: int, splits: int,
    SPLITS: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One head's output from its splits. Dilution's have no Top, as they share a scale already."""
    await_previous(EARLY)
    h, b, split, d = tl.program_id(0), tl.program_id(1), tl.arange(0, SPLITS), tl.arange(0, BD)
    pages, share = _split(tl.load(Sizes + layer * tl.num_programs(1) + b), splits)
    head, ran = b * tl.num_programs(0) + h, split * share < pages
    at = head * splits + split
    mass, acc = tl.load(Mass + at, ran, 0.0), tl.load(Acc + at[:, None] * BD + d[None, :], ran[:, None], 0.0)
    if Top is None:
        out = tl.sum(acc, 0) / (tl.sum(mass, 0) + EPS)
    else:
        tops = tl.load(Top + at, ran, LOWEST)
        scale = tl.exp(tops - tl.max(tops, 0))
        out = tl.sum(acc * scale[:, None], 0) / tl.sum(mass * scale, 0)
    tl.store(Out + head * D + d, out, d < D)


def attend(operator: str, q: Tensor, storage: Storage, batch: Batch, layer: int, bound: float) -> Tensor:
    """The output for q [batch, heads, head_dim], whose own keys are stored already. It updates the history."""
    shape, (size, heads, head_dim), width = shape_of(storage, batch), q.shape, batch.table.shape[2]
    splits = max(MIN_SPLITS, min(MAX_SPLITS, PROGRAMS // (size * shape["KV_HEADS"])))
    top, mass, shares = (q.new_empty(size, heads, splits, dtype=torch.float32) for _ in range(3))
    acc, out = top.new_empty(size, heads, splits, shape["BD"]), torch.empty_like(q)
    grid, cache, where = (shape["KV_HEADS"], splits, size), tuple(storage), tuple(batch)
    options = shape | _options(q) | early_launch(q)
    scan_keys[grid](q, cache, where, top, mass, acc, layer, width, bound, operator, **options)
    partials: tuple[Tensor | None, ...] = top, mass, acc
    if operator == "dilution":
        dilute[grid](cache, where, top, mass, shares, acc, layer, width, MAX_SPLITS, **options)
        partials = None, shares, acc
    join[heads, size](batch.sizes, *partials, out, layer, splits, MAX_SPLITS, head_dim, shape["BD"], **early_launch(q))
    return out


def _options(q: Tensor) -> dict[str, int]:
    """Wide rows leave no shared memory for prefetching."""
    return OPTIONS if q.shape[2] * q.itemsize <= 256 else {"num_warps": 4, "STAGES": 1}
