"""What a converted model's decode step gathers on its way through the layers, to vote once at the end."""

import torch
from torch import Tensor

from heedful.model.attention import Attention
from heedful.model.paged.pool import Pool
from heedful.model.selector import Selector, read_together


class Ballots:
    """It stays empty for any other model."""

    def __init__(self, pool: Pool, rows: Tensor) -> None:
        self._pool, self._rows = pool, rows
        self._layers: list[tuple[Selector, Tensor, Tensor]] = []

    def __len__(self) -> int:
        return len(self._layers)

    def add(self, layer: Attention, q: Tensor, ballot: Tensor | None) -> tuple[str, float]:
        """Returns the decode kernels' name for the layer's operator, and the F beyond which they mask a key."""
        if ballot is None:
            return layer.operator, self._pool.bounds[layer.layer]
        assert layer.selector and layer.cutoff
        self._layers.append((layer.selector, ballot, q))
        return "selector", layer.cutoff  # which holds with eviction off, too

    def read(self) -> tuple[Tensor, Tensor]:
        """The selectors' q and k [layers, batch, size]. The heads' own queries are left for `Pool.gaze`."""
        selectors, ballots, queries = zip(*self._layers, strict=True)
        self._pool.last_queries.index_copy_(1, self._rows, torch.stack(queries))
        return read_together(selectors, ballots)
