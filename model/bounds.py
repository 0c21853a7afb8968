"""Bounds on a selective layer's logits that hold for every input, so that a key can be evicted for good."""

import math

import torch
from torch import Tensor

from heedful.kernels.selective.bound import margin
from heedful.model.attention import Attention, Norm

ROUNDING = 1.02  # how far 16-bit arithmetic can stretch a product of two normalised vectors, or one projection


def eviction_bound(layer: Attention, norm: Norm, max_length: int) -> float:
    """The history beyond which any key is dead to any query that the layer, after `norm`, could ever make."""
    if layer.operator != "selective":
        return math.inf
    if layer.config.selector:
        return layer.config.selector.cutoff
    q, k = _longest(layer, norm)
    gap = 2 * (_reach(layer, q) * k).max().item()
    return gap + margin(max_length, layer.out.weight.dtype)


def reach(layer: Attention, norm: Norm) -> Tensor:
    """By key head, the most that a logit can change when the key moves a distance of 1."""
    config = layer.config
    if layer.operator != "selective" or layer.selector:  # a cut-off is the only rule where there is one
        return layer.out.weight.new_full((config.key_heads,), torch.inf, dtype=torch.float32)
    return _reach(layer, _longest(layer, norm)[0])


def _reach(layer: Attention, longest_queries: Tensor) -> Tensor:
    return longest_queries.view(layer.config.key_heads, -1).amax(1) / math.sqrt(layer.config.head_dim) * ROUNDING


@torch.no_grad()
def _longest(layer: Attention, norm: Norm) -> tuple[Tensor, Tensor]:
    """The greatest length of a query, by head, and of a key, by key head."""
    config, unit = layer.config, math.sqrt(layer.config.head_dim)  # the length that QK-norm gives
    ones = layer.out.weight.new_ones(config.heads, dtype=torch.float32)
    if layer.gain is not None:
        q, k = unit * layer.gain.float().abs(), unit * ones[: config.key_heads]
    elif layer.q_gain is not None and layer.k_gain is not None:
        q, k = (unit * gain.float().abs().max() * ones for gain in (layer.q_gain, layer.k_gain))
        k = k[: config.key_heads]
    else:
        q, k, _ = _longest_projections(layer, norm).split(layer.split)
        if layer.shift is not None:
            k = k * (layer.shift.float().abs() + (1 - layer.shift.float()).abs())
    stretch = config.rope_scaling.gain if config.rope_scaling and layer.rotates else 1.0
    return q * stretch, k * stretch


def _longest_projections(layer: Attention, norm: Norm) -> Tensor:
    """By head of q, k and v. A head is A·z + b, where z is the normalised input, of length √width at most."""
    weight, size = layer.qkv.weight.float(), layer.config.head_dim
    a, b = (weight * norm.weight.float()).unflatten(0, (-1, size)), weight.new_zeros(len(weight))
    if (norm_bias := getattr(norm, "bias", None)) is not None:
        b += weight @ norm_bias.float()
    if "qkv" in layer.config.biases:
        b += layer.qkv.bias
    spectral = torch.linalg.eigvalsh((a @ a.mT).cpu())[:, -1].sqrt().to(a.device)
    longest: Tensor = (spectral * math.sqrt(layer.config.width) + b.view(-1, size).norm(dim=1)) * ROUNDING
    return longest
