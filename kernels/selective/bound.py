"""When a key is dead.

F is 0 on the diagonal, so a row's normaliser is at least exp(L[i,i]). Given gap >= L[i,j] - L[i,i], key j
has a weight of at most exp(gap - F[i,j]). F never decreases, so once it passes gap + ln(2^bits * length),
all such keys together hold under 2^-bits of any later row's weight.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from heedful.kernels.inputs import sum_dtype

FADE = 16.0  # the memory loss counts a key as held to the degree relu(1 - F / FADE)


def margin(length: int, dtype: torch.dtype) -> float:
    """How far past the gap F must be for the dead keys to vanish in `dtype`'s rounding."""
    bits = {2: 16, 4: 24, 8: 53}[dtype.itemsize]
    return max(math.log(length) + bits * math.log(2), FADE)


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    dots: Tensor = torch.linalg.vecdot(a.to(sum_dtype(a)), b.to(sum_dtype(b)))
    return dots


def death_limit(q: Tensor, k: Tensor, scale: float, row_dots: Callable[[Tensor, Tensor], Tensor] = _row_dots) -> Tensor:
    """[batch]: the F beyond which a key is dead to these queries. It says nothing of later ones."""
    with torch.no_grad():
        q_square, k_square = row_dots(q, q).amax(-1), row_dots(k, k).amax(-1)
    reach = (q_square.view(*k_square.shape, -1) * k_square[..., None]).amax((1, 2)).sqrt()
    return 2 * scale * reach + margin(k.shape[2], q.dtype)
