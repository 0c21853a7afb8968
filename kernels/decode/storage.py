"""How the paged cache lies in memory.

A page holds PAGE slots of one layer of one sequence. Slots are in no particular order, with two exceptions:
position 0 is never evicted, so it stays in the first slot, and the newest token is in the last.
"""

from typing import NamedTuple

from torch import Tensor

PAGE = 64


class Storage(NamedTuple):
    """Each tensor is indexed by page first. Page 0 is never handed out: a batch's padding writes there.

    Dilution has a channel of history for each head. Selective has two: the query at position p reads channel
    p % 2 and head 0 writes the other, so the heads need not wait for each other.

    A converted model's entries are few, so each byte counts: it stores no logits. Others store no selector keys.
    """

    keys: Tensor  # [pages, kv_heads, head_dim, PAGE]; transposed, so that logits too are a weighted sum of rows
    values: Tensor  # [pages, kv_heads, PAGE, head_dim]
    history: Tensor  # [pages, channels, PAGE], float32
    logits: Tensor  # [pages, heads, PAGE], float32: the latest query's, for dilution and for watched sequences
    positions: Tensor  # [pages, PAGE], int32
    selector_keys: Tensor  # [pages, selector size, PAGE]

    @property
    def lasting(self) -> list[Tensor]:
        """The parts that go with a key when it moves."""
        parts = self.keys, self.values, self.history, self.positions, self.selector_keys
        return [part for part in parts if part.numel()]


class Listing(NamedTuple):
    """The pages of several groups of slots, such as one layer of each sequence in a batch, in a row."""

    groups: int
    pages: Tensor  # [n]
    group: Tensor  # [n]: whose page it is
    slots: Tensor  # [n, PAGE]: each slot's number within its group
    used: Tensor  # [n, PAGE]: false past a group's last slot, where memory holds anything
