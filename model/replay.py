"""Running a text through a language model again, one layer at a time and in small pieces.

A layer's input is all that the later layers need. So a replay stops at the layer that is asked for, can go on
from there later, and holds one layer's cache at most.
"""

from typing import cast

import torch
from torch import Tensor

from heedful.kernels.maps.op import new_trace
from heedful.kernels.maps.trace import Trace, Work
from heedful.model.bounds import eviction_bound
from heedful.model.lm import Block, LanguageModel

PIECES = {"cpu": (64, 1024, 2**21), "cuda": (1024, 32768, 2**31)}  # fewest and most tokens, and tokens × cached keys


def run_layer(model: LanguageModel, layer: int, x: Tensor) -> Work[Tensor]:
    """From this layer's input [1, length, width] to the next one's."""
    fewest, most, area = PIECES[x.device.type]
    cache, out, first = model.new_cache(x.shape[1]), torch.empty_like(x), 0
    while first < x.shape[1]:
        size = min(max(area // (cache.layers[layer].size + 1) // fewest, 1) * fewest, most)
        last = min(first + size, x.shape[1])
        out[:, first:last] = model.blocks[layer](x[:, first:last], model.new_pass(first, last, caches=cache.layers))
        cache.evict()
        first = last
        yield
    return out


def trace_layer(model: LanguageModel, layer: int, x: Tensor) -> Work[Trace]:
    """The q and k that this layer, and any selector of it, make of its input."""
    config, length, size = model.config, x.shape[1], PIECES[x.device.type][1]
    block, last_key = cast(Block, model.blocks[layer]), None
    q, k = (x.new_empty(heads, length, config.head_dim) for heads in (config.heads, config.key_heads))
    selector = block.attention.selector
    voters = [x.new_empty(1, length, width) for width in selector.split[:2]] if selector else []
    for first in range(0, length, size):
        last = min(first + size, length)
        qkv = block.attention.qkv(block.attention_norm(x[:, first:last]))
        queries, keys, _, last_key = block.attention.heads(qkv, last_key, model.new_pass(first, last).rotation)
        q[:, first:last], k[:, first:last] = queries[0].transpose(0, 1), keys[0].transpose(0, 1)
        if selector:
            voters[0][:, first:last], voters[1][:, first:last] = selector(
                selector.ballot(selector.norm(x[:, first:last]))
            )
        yield
    bound = eviction_bound(block.attention, block.attention_norm, length)
    return new_trace(config.operator(layer), q, k, bound, voters)
