"""Running a text through a language model again, one layer at a time and in small pieces.

A layer's input is all that the later layers need. So a replay stops at the layer that is asked for, can go on
from there later, and holds one layer's cache at most.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from heedful.kernels.maps.op import new_trace
from heedful.kernels.maps.trace import Trace, Work
from heedful.model.attention import Pass, rotation
from heedful.model.cache import Cache
from heedful.model.lm import Block, LanguageModel

PIECES = {"cpu": (64, 1024, 2**21), "cuda": (1024, 32768, 2**31)}  # fewest and most tokens, and tokens × cached keys


def embed(model: LanguageModel, ids: Sequence[int]) -> Tensor:
    """The first layer's input, [1, length, width]."""
    x = model.embedding(torch.tensor([ids], device=model.device))
    return rms_norm(x, [model.config.width], eps=model.config.norm_eps)


def run_layer(model: LanguageModel, layer: int, x: Tensor) -> Work[Tensor]:
    """From this layer's input [1, length, width] to the next one's."""
    fewest, most, area = PIECES[x.device.type]
    cache, out, first = model.new_cache(x.shape[1]), torch.empty_like(x), 0
    while first < x.shape[1]:
        size = min(max(area // (cache.layers[layer].size + 1) // fewest, 1) * fewest, most)
        last = min(first + size, x.shape[1])
        out[:, first:last] = model.blocks[layer](x[:, first:last], _step(model, cache, first, last))
        cache.evict()
        first = last
        yield
    return out


def trace_layer(model: LanguageModel, layer: int, x: Tensor) -> Work[Trace]:
    """The q and k that this layer makes of its input."""
    config, length, size = model.config, x.shape[1], PIECES[x.device.type][1]
    block, cache = cast(Block, model.blocks[layer]), model.new_cache(length)
    q, k = (x.new_empty(heads, length, config.head_dim) for heads in (config.heads, config.key_heads))
    for first in range(0, length, size):
        last = min(first + size, length)
        normed, step = block.attention_norm(x[:, first:last]), _step(model, cache, first, last)
        q[None, :, first:last], k[None, :, first:last], _ = block.attention._project(normed, step)
        yield
    return new_trace(config.operator(layer), q, k, cache.layers[layer].bound)


def _step(model: LanguageModel, cache: Cache, first: int, last: int) -> Pass:
    positions = torch.arange(first, last, device=model.device)
    turn = rotation(positions, model.config) if model.config.positions == "rope" else None
    return Pass(positions, turn, cache, None, None)
