"""When a key is dead.

F is 0 on the diagonal, so a row's normaliser is at least exp(L[i,i]). Given gap >= L[i,j] - L[i,i], key j
has a weight of at most exp(gap - F[i,j]). F never decreases, so once it passes gap + ln(2^bits * length),
all such keys together hold under 2^-bits of any later row's weight.
"""

import math

import torch
from torch import Tensor

from heedful.kernels.inputs import sum_dtype

FADE = 16.0  # the memory loss counts a key as held to the degree relu(1 - F / FADE)


def margin(length: int, dtype: torch.dtype) -> float:
    """How far past the gap F must be for the dead keys to vanish in `dtype`'s rounding."""
    bits = {2: 16, 4: 24, 8: 53}[dtype.itemsize]
    return max(math.log(length) + bits * math.log(2), FADE)


def death_limit(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """[batch]: the F beyond which a key is dead to these queries. It says nothing of later ones."""
    q_norm, k_norm = (torch.linalg.vector_norm(x.detach(), dim=-1, dtype=sum_dtype(x)).amax(-1) for x in (q, k))
    reach: Tensor = (q_norm.view(*k_norm.shape, -1) * k_norm[..., None]).amax((1, 2))
    return 2 * scale * reach + margin(k.shape[2], q.dtype)
