"""Two ways to shrink a softmax model's cache without training. They are here to be compared with, and are not served.

Both keep each key's original position, and evict every `chunk` tokens, so they always hold `slots` keys or more.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from heedful.kernels.softmax import causal_logits
from heedful.model.cache import Cache, LayerCache
from heedful.model.sight import Sight
from heedful.training.evals.reader import Reader

SINKS = 4
CHUNK = 128


class Slots(LayerCache):
    """Holds the newest keys, and in each head the older ones with the highest `scores`.

    No tensor is ever changed in place, so branches can share them.
    """

    def __init__(self, slots: int, recent: int, max_length: int) -> None:
        super().__init__(torch.inf, max_length)
        self.slots, self.recent = slots, recent
        self.scores: Tensor | None = None  # [batch, kv_heads, size]; without them, the oldest keys stay

    def append(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.stack([k, v])
        self._kv = torch.cat([self._kv, new], 3) if self.size else new
        self.size = self._kv.shape[3]
        return self._kv[0], self._kv[1]

    def evict(self) -> None:
        if self.size <= self.slots:
            return
        old, kept, self.size = self.size - self.recent, self.slots - self.recent, self.slots
        if self.scores is None:
            chosen = self._kv[:, :, :, :kept]
        else:
            best, where = self.scores[..., :old].topk(kept, sorted=False)
            chosen = self._kv.gather(3, where[None, ..., None].expand(2, -1, -1, -1, self._kv.shape[4]))
            self.scores = torch.cat([best, self.scores[..., old:]], 2)
        self._kv = torch.cat([chosen, self._kv[:, :, :, old:]], 3)


@dataclass(frozen=True, kw_only=True)
class Window(Reader):
    """The first few keys and the newest, after Xiao et al., arXiv 2309.17453."""

    slots: int
    chunk: int = CHUNK

    @property
    def recent(self) -> int:
        return max(0, self.slots - SINKS)

    def new_cache(self, length: int) -> Cache:
        cache = self.model.new_cache(length)
        cache.layers = [Slots(self.slots, self.recent, length) for _ in cache.layers]
        return cache


class HeavyHitters(Window):
    """H2O: half for the newest keys, and half for those with the most attention so far.

    After Zhang et al., arXiv 2306.14048. Each key head chooses for itself, by the sum over its query heads.
    """

    @property
    def recent(self) -> int:
        return self.slots // 2

    def features(self, ids: Tensor, cache: Cache) -> Tensor:
        layers = iter(cache.layers)

        def score(sight: Sight) -> None:
            layer, (batch, kv_heads, keys, head_dim) = next(layers), sight.k.shape
            assert isinstance(layer, Slots)
            weights = causal_logits(sight.q, sight.k, head_dim**-0.5).softmax(-1)
            scores = weights.view(batch, kv_heads, -1, keys).sum(2, dtype=torch.float32)
            if layer.scores is not None:
                scores[..., : layer.scores.shape[2]] += layer.scores
            layer.scores = scores

        return self.model.features(ids, cache, observer=score)


BASELINES: dict[str, type[Window]] = {"sinks + window": Window, "H2O": HeavyHitters}
