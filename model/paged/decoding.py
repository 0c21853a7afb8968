"""One decode step for a batch of the pool's rows."""

from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from heedful.kernels import inputs
from heedful.kernels.decode.plain import PlainAttention, vote
from heedful.kernels.decode.slabs import places, plan
from heedful.kernels.decode.storage import PAGE
from heedful.kernels.packed import Map, pack
from heedful.model.attention import Attention
from heedful.model.devices import host_memory
from heedful.model.lm import LanguageModel
from heedful.model.paged.ballots import Ballots
from heedful.model.paged.pool import Pool
from heedful.model.rope import rotation
from heedful.model.steps import Step

MOST_PACKED = 2**33  # bytes of weights

_packed: WeakKeyDictionary[Pool, dict[int, Map]] = WeakKeyDictionary()  # they last as long as the engine that asked


def decode(model: LanguageModel, pool: Pool, ids: Tensor, rows: Tensor, positions: Tensor, watched: Tensor) -> Tensor:
    """Float32 logits [batch, vocabulary] after one more token in each row. The arguments are each [batch].

    `Pool.gaze` can then be asked about the `watched` rows. With Triton this never waits, and fits a CUDA graph.
    """
    if inputs.backend(model.device) == "triton":
        from heedful.model.paged.fused_decoding import FusedDecode

        fused = FusedDecode(pool, rows, positions, watched)
        x = model.run_layers(model.embed(ids, fused), fused)
        fused.vote()
        return fused.logits(model, x)
    step = PlainDecode(pool, rows, positions, watched, packed_maps(model, pool))
    x = model.run_layers(model.embed(ids, step), step)
    step.vote()
    return step.project(x, model.head, norm=model.final_norm).float()


class PlainDecode(Step):
    def __init__(self, pool: Pool, rows: Tensor, positions: Tensor, watched: Tensor, maps: dict[int, Map]) -> None:
        self._pool, self._rows, self.positions, self.maps = pool, rows, positions, maps
        self._rotation = rotation(positions[:, None], pool.config)
        last = positions - pool.evicted[:, rows]  # [layers, batch]: each new token's slot
        table = pool.table[:, rows, : int(last.max()) // PAGE + 1].long()
        page, slot = table.gather(2, last[..., None] // PAGE), last[..., None] % PAGE  # [layers, batch, 1]
        pool.storage.history[page, :, slot] = 0
        pool.storage.positions[page, slot] = positions[:, None].int()
        self._places = list(zip(*places(page, slot, pool.storage), strict=True))
        self._slabs = plan(table.cpu().numpy(), last.cpu().numpy() + 1, pool.storage)
        self._attention = PlainAttention(pool.storage, positions, keep=bool(watched.any()))
        self._ballots, self._newest = Ballots(pool, rows), (last, page[..., 0], slot[..., 0])

    def attend(self, layer: Attention, qkv: Tensor, ballot: Tensor | None = None) -> Tensor:
        pool, number, shifts = self._pool, layer.layer, self._pool.config.key_shift
        before = pool.last_keys[number, self._rows, None] if shifts else None
        q, k, v, last_key = layer.heads(qkv.unsqueeze(1), before, self._rotation)
        pool.storage.keys.put_(self._places[number][0], k)
        pool.storage.values.put_(self._places[number][1], v)
        if shifts:
            pool.last_keys[number, self._rows] = last_key[:, 0]
        operator, bound = self._ballots.add(layer, q := q[:, 0], ballot)
        return self._attention.attend(operator, q, self._slabs[number], bound).flatten(1)

    def vote(self) -> None:
        if self._ballots:
            (q, k), (last, page, slot), pool = self._ballots.read(), self._newest, self._pool
            pool.storage.selector_keys[page, :, slot] = k
            listing = pool.listing(np.arange(len(q))[:, None], self._rows.tolist(), (self.positions + 1).tolist())
            vote(q.flatten(0, 1), (self.positions % 2).repeat(len(q)), last.flatten(), listing, pool.storage)


def packed_maps(model: LanguageModel, pool: Pool) -> dict[int, Map]:
    """Quicker linear maps for a CPU, as a step's `maps`. They copy the weights, so only if memory is plentiful."""
    if pool not in _packed:
        layers = (layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear))
        matrices = [(model.head, None), *((layer.weight, layer.bias) for layer in layers)]
        size = sum(weight.nbytes for weight, _ in matrices)
        wanted = model.head.is_cpu and size < min(MOST_PACKED, host_memory() / 5)
        _packed[pool] = {id(weight): pack(weight, bias) for weight, bias in matrices if wanted}
    return _packed[pool]
