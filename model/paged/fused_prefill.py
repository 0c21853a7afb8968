"""A chunk of a prompt on the Triton kernels. Nothing waits for the device, so it fits a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heedful.kernels.decode.append import HeadWeights
from heedful.kernels.dilution.op import dilution_attention
from heedful.kernels.prefill import attention, dense, selecting, store
from heedful.kernels.prefill.chunk import Chunk
from heedful.kernels.selective.op import selective
from heedful.model.attention import Attention
from heedful.model.paged.pool import Pool
from heedful.model.paged.wide_steps import WideStep
from heedful.model.rope import rotation


class FusedPrefill(WideStep):
    """For states [tokens, width], padding included. `span` is as in `Chunk`.

    `pasts` are each layer's slots before the chunk. Softmax layers don't need theirs, so a graph of a model that has
    no others can start anywhere.
    """

    def __init__(self, pool: Pool, span: Tensor, tokens: int, pasts: Sequence[int], skip: bool) -> None:
        self._pool, self._chunk, self._pasts, self._skip = pool, Chunk(pool.table, pool.evicted, span), pasts, skip
        self.positions = span[1] + torch.arange(tokens, device=pool.device).minimum(span[2] - 1)
        self._rotation = rotation(self.positions, pool.config)

    def attend(self, layer: Attention, qkv: Tensor, ballot: Tensor | None = None) -> Tensor:
        pool, past, where = self._pool, self._pasts[layer.layer], (self._pool.storage, self._chunk, layer.layer)
        weights = HeadWeights(layer.shift, layer.gain, layer.q_gain, layer.k_gain)
        heads = qkv, weights, self._rotation if layer.rotates else None, pool.config.norm_eps, pool.last_keys
        if layer.operator == "softmax":
            return attention.attend(store.store(layer.operator, *heads, (None, None), *where), *where).flatten(1)
        cached = dense.gather(past, len(qkv), *where)
        q, k, v = (
            part.transpose(0, 1)[None] for part in (store.store(layer.operator, *heads, cached, *where), *cached)
        )
        history = dense.load_history(layer.operator == "selective", past, *where)
        if layer.operator == "selective":
            selector = None
            if layer.selector:
                selector_q, selector_k = layer.selector(ballot)
                selector = selecting.join(selector_q, selector_k, past, *where)
            y, history, _ = selective(
                q, k, v, history, selector=selector, cutoff=layer.cutoff, skip=self._skip, keep=True
            )
        else:
            y, history = dilution_attention(q, k, v, history=history, return_history=True)
        dense.save_history(history, *where)
        return y[0].transpose(0, 1).flatten(1)
