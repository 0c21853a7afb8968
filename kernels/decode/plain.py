"""Paged decoding in PyTorch. `embedding_bag` sums rows where they lie, so K and V are read once and never copied."""

import torch
from torch import Tensor

from heedful.kernels.decode.slabs import Slab
from heedful.kernels.decode.storage import PAGE, Listing, Storage
from heedful.kernels.dilution.reference import EPS


class PlainAttention:
    """For each layer of one step. positions: [batch]. With `keep`, the logits stay in the storage."""

    def __init__(self, storage: Storage, positions: Tensor, *, keep: bool) -> None:
        (_, kv_heads, head_dim, _), heads = storage.keys.shape, storage.logits.shape[1]
        self._storage, self._parity, self._keep = storage, positions[:, None] % 2, keep
        self._keys, self._values = storage.keys.flatten(0, 2), storage.values.flatten(0, 2)
        self._channels = torch.arange(head_dim, device=positions.device)
        self._head_rows = torch.arange(heads, device=positions.device)[:, None] // (heads // kv_heads) * PAGE

    def attend(self, operator: str, q: Tensor, slabs: list[Slab], bound: float) -> Tensor:
        """The output for q [batch, heads, head_dim], whose own keys are stored already. It updates the history."""
        if len(slabs) == 1:
            return self._attend(operator, q, slabs[0], bound)
        out = torch.empty_like(q)
        for slab in slabs:
            out[slab.members] = self._attend(operator, q[slab.members], slab, bound)
        return out

    def _attend(self, operator: str, q: Tensor, slab: Slab, bound: float) -> Tensor:
        (batch, heads, head_dim), history = q.shape, self._storage.history
        rows = slab.key_rows + self._channels
        logits = _weighted_rows(self._keys, rows, q.unsqueeze(2).expand_as(rows)).view(batch, heads, -1).float()
        logits.mul_(head_dim**-0.5).masked_fill_(slab.unused, -torch.inf)
        if self._keep and operator != "selector":
            self._storage.logits[slab.pages] = _by_page(logits)

        if operator in ("selective", "selector"):  # a selector's votes are left to `vote`
            channel = self._parity if slab.members is None else self._parity[slab.members]
            f = history[slab.pages, channel].flatten(1)
            if operator == "selective":
                votes = logits[:, 0].relu().scatter_(1, slab.newest, 0)
                votes[:, 0] = 0
                history[slab.pages, 1 - channel] = (f + votes).view(batch, -1, PAGE)
            f = f.unsqueeze(1)
            weights = (logits - f).masked_fill_(slab.unused | (f > bound), -torch.inf).softmax(2)
        elif operator == "dilution":
            p = logits.softmax(2)
            demand = history[slab.pages, :heads].transpose(1, 2).flatten(2) + p
            history[slab.pages, :heads] = _by_page(demand)
            share = (p / (demand + EPS)).masked_fill_(slab.unused, 0)
            weights = share / (share.sum(2, keepdim=True) + EPS)
        else:
            weights = logits.softmax(2)
        return _weighted_rows(self._values, slab.value_rows + self._head_rows, weights.to(q.dtype)).view_as(q)


def vote(q: Tensor, channels: Tensor, newest: Tensor, listing: Listing, storage: Storage) -> None:
    """Add the selectors' votes to the history. The first three are by group: q [groups, size], and two integers."""
    q, channel, slots = q[listing.group].float() * q.shape[1] ** -0.5, channels[listing.group], listing.slots
    votes = (q[:, None] @ storage.selector_keys.index_select(0, listing.pages).float())[:, 0].relu_()
    votes.masked_fill_((slots == 0) | (slots >= newest[listing.group, None]), 0)
    storage.history[listing.pages, 1 - channel] = storage.history[listing.pages, channel] + votes


def _by_page(scores: Tensor) -> Tensor:
    """[batch, heads, slots] as [batch, pages, heads, PAGE]."""
    return scores.view(*scores.shape[:2], -1, PAGE).transpose(1, 2)


def _weighted_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """For rows and weights [..., count], the weighted sums of those rows of the table: [all of ..., width]."""
    starts = torch.arange(0, rows.numel(), rows.shape[-1], device=rows.device)
    return torch.embedding_bag(table, rows.view(-1), starts, per_sample_weights=weights.reshape(-1))[0]


def softmax(scores: Tensor, listing: Listing) -> Tensor:
    """Of scores [n, heads, PAGE], over the used slots of each group."""
    scores = torch.where(listing.used[:, None], scores, -torch.inf)
    peaks = scores.amax(2)
    top = peaks.new_full((listing.groups, peaks.shape[1]), -torch.inf)
    top.scatter_reduce_(0, listing.group[:, None].expand_as(peaks), peaks, "amax")
    weights = (scores - top[listing.group, :, None]).exp_()
    totals = torch.zeros_like(top).index_add_(0, listing.group, weights.sum(2))
    return weights.div_(totals[listing.group, :, None])
