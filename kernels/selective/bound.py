"""When a key is dead.

F is 0 on the diagonal and at position 0, so a row's normaliser is at least exp(floor), where the floor is the larger
of those two logits. Given gap >= L[i,j] - floor, key j has a weight of at most exp(gap - F[i,j]). F never decreases,
so once it passes gap + ln(2^bits * length), all such keys together hold under 2^-bits of any later row's weight.
"""

import math

import torch
from torch import Tensor

FADE = 16.0  # the F at which the memory loss counts a key as gone


def margin(length: int, dtype: torch.dtype) -> float:
    """How far past the gap F must be for the dead keys to vanish in `dtype`'s rounding."""
    bits = {2: 16, 4: 24, 8: 53}[dtype.itemsize]
    return max(math.log(length) + bits * math.log(2), FADE)


def extremes(q: Tensor, k: Tensor, history: Tensor) -> Tensor:
    """[3, batch, heads]: the longest query, the longest key, and how far below 0 any row's floor lies, as q·k."""
    q, k = (x.to(history.dtype).unflatten(1, (k.shape[1], -1)) for x in (q, k))
    own, first = (q * k[..., -q.shape[3] :, :]).sum(-1), (q @ k[..., :1, :].mT)[..., 0]
    unvoted = history[:, 0, None, None, None] == 0  # position 0, unless the caller gave it votes
    floor = torch.where(unvoted, own.maximum(first), own)
    found = q.norm(dim=-1).amax(-1), k.norm(dim=-1).amax(-1).expand(q.shape[:3]), floor.amin(-1).neg().relu()
    return torch.stack(found).flatten(2)


def death_limit(found: Tensor, scale: float, length: int, dtype: torch.dtype, cutoff: float | None = None) -> Tensor:
    """[batch]: the F beyond which a key is dead to the queries with these `extremes`. It says nothing of later ones."""
    q_norm, k_norm, dip = found.unbind()
    limit = dip.addcmul(q_norm, k_norm).amax(1).mul_(scale).add_(margin(length, dtype))
    return limit if cutoff is None else limit.clamp_(max=cutoff)
