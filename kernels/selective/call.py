"""The arguments of one call of the selective operator."""

from typing import NamedTuple

from torch import Tensor

from heedful.kernels.selective.bound import FADE


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    selector_q: Tensor | None  # [batch, 1, queries, selector_dim]
    selector_k: Tensor | None  # [batch, 1, keys, selector_dim]
    scale: float
    vote_scale: float
    cutoff: float | None

    @property
    def voters(self) -> tuple[Tensor, Tensor]:
        """The q and k whose head 0 votes."""
        if self.selector_q is None or self.selector_k is None:
            return self.q, self.k
        return self.selector_q, self.selector_k

    @property
    def fade(self) -> float:
        """The memory loss counts a key as held to the degree relu(1 - F / fade)."""
        return FADE if self.cutoff is None else min(FADE, self.cutoff)

    def rows(self, first: int, count: int) -> "Call":
        """The call for some of the queries, to which the earlier ones' keys are a cache."""
        queries, keys = slice(first, first + count), slice(self.k.shape[2] - self.q.shape[2] + first + count)
        parts = zip(self[:5], (queries, keys, keys, queries, keys), strict=True)
        return Call._make([*(None if x is None else x[:, :, part] for x, part in parts), *self[5:]])
