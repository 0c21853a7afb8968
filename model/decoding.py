"""One decode step for a batch of the pool's rows."""

import numpy as np
import torch
from torch import Tensor

from heedful.kernels import inputs
from heedful.kernels.decode import plain
from heedful.kernels.decode.storage import PAGE
from heedful.model.attention import Attention
from heedful.model.lm import LanguageModel
from heedful.model.pool import Pool
from heedful.model.rope import rotation
from heedful.model.steps import Step


def decode(model: LanguageModel, pool: Pool, ids: Tensor, rows: Tensor, positions: Tensor, watched: Tensor) -> Tensor:
    """Float32 logits [batch, vocabulary] after one more token in each row. The arguments are each [batch].

    `Pool.gaze` can then be asked about the `watched` rows. With Triton this never waits, and fits a CUDA graph.
    """
    if inputs.backend(model.device) == "triton":
        from heedful.model.fused_decoding import FusedDecode

        fused = FusedDecode(pool, rows, positions, watched)
        return fused.logits(model, model.run_layers(model.embed(ids, fused), fused))
    step = PlainDecode(pool, rows, positions)
    return model.logits(model.run_layers(model.embed(ids, step), step)).float()


class PlainDecode(Step):
    def __init__(self, pool: Pool, rows: Tensor, positions: Tensor) -> None:
        self._pool, self._rows, self.positions = pool, rows, positions
        self._on_host = np.asarray(rows.cpu()), np.asarray(positions.cpu()) + 1
        self._rotation = rotation(positions[:, None], pool.config)
        last = positions - pool.evicted[:, rows]  # [layers, batch]: each new token's slot
        self._page = pool.table[torch.arange(len(last), device=pool.device)[:, None], rows, last // PAGE].long()
        self._slot = last % PAGE
        pool.storage.history[self._page, :, self._slot] = 0
        pool.storage.positions[self._page, self._slot] = positions.int()

    def attend(self, layer: Attention, qkv: Tensor) -> Tensor:
        pool, number = self._pool, layer.layer
        q, k, v, last_key = layer.heads(qkv[:, None], pool.last_keys[number, self._rows, None], self._rotation)
        page, slot = self._page[number], self._slot[number]
        pool.storage.keys[page, :, :, slot], pool.storage.values[page, :, slot] = k[:, 0], v[:, 0]
        pool.last_keys[number, self._rows] = last_key[:, 0]
        listing = pool.listing(number, *self._on_host)
        out = plain.attend(layer.operator, q[:, 0], pool.storage, listing, self.positions, pool.bounds[number])
        return out.flatten(1)
