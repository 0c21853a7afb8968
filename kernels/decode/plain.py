"""Paged decoding in PyTorch. `embedding_bag` sums rows where they lie, so K and V are read once and never copied."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from heedful.kernels.decode.storage import PAGE, Listing, Storage
from heedful.kernels.dilution.reference import EPS


def softmax(scores: Tensor, listing: Listing) -> Tensor:
    """Of scores [n, heads, PAGE], over the used slots of each group."""
    scores = torch.where(listing.used[:, None], scores, -torch.inf)
    peaks = scores.amax(2)
    top = peaks.new_full((listing.groups, peaks.shape[1]), -torch.inf)
    top.scatter_reduce_(0, listing.group[:, None].expand_as(peaks), peaks, "amax")
    weights = (scores - top[listing.group, :, None]).exp_()
    return weights.div_(_totals(weights, listing))


def attend(operator: str, q: Tensor, storage: Storage, listing: Listing, positions: Tensor, bound: float) -> Tensor:
    """The output for q [batch, heads, head_dim], whose own keys are stored already. It updates the history."""
    (_, heads, head_dim), kv_heads, pages = q.shape, storage.keys.shape[1], listing.pages
    blocks = (pages[:, None] * kv_heads + torch.arange(heads, device=q.device) // (heads // kv_heads))[..., None]
    channels = blocks * head_dim + torch.arange(head_dim, device=q.device)
    logits = _weighted_rows(storage.keys, channels, q[listing.group]).float() * head_dim**-0.5
    storage.logits[pages] = logits

    if operator == "selective":
        position = positions[listing.group]
        f = storage.history[pages, position % 2]
        weights = softmax(logits - f.masked_fill(f > bound, torch.inf)[:, None], listing)
        exempt = (listing.slots == 0) | (storage.positions[pages] == position[:, None])
        storage.history[pages, 1 - position % 2] = f + logits[:, 0].relu().masked_fill_(exempt, 0)
    elif operator == "dilution":
        p = softmax(logits, listing)
        storage.history[pages, :heads] = demand = storage.history[pages, :heads] + p
        share = torch.where(listing.used[:, None], p / (demand + EPS), 0)
        weights = share / (_totals(share, listing) + EPS)
    else:
        weights = softmax(logits, listing)

    slots = blocks * PAGE + (listing.slots % PAGE * listing.used)[:, None]  # an unused slot may hold NaN
    parts = _weighted_rows(storage.values, slots, weights.to(q.dtype)).float()
    return parts.new_zeros(q.shape).index_add_(0, listing.group, parts).to(q.dtype)


def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For rows and weights [n, heads, count], the weighted sums of those rows of the table: [n, heads, width]."""
    rows, shape = rows.flatten(0, 1), (*rows.shape[:2], -1)
    return embedding_bag(rows, table.flatten(0, 2), mode="sum", per_sample_weights=weights.view_as(rows)).view(shape)


def _totals(weights: Tensor, listing: Listing) -> Tensor:
    sums = weights.sum(2, keepdim=True)
    return sums.new_zeros(listing.groups, *sums.shape[1:]).index_add_(0, listing.group, sums)[listing.group]
