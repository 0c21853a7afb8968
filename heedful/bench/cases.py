"""Inputs on which selective attention can be timed honestly.

Random normal q and k kill every key within about a hundred positions, which would flatter it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.model.sight import Sight
from heedful.training.lm.scoring import cut, inputs_for

Inputs = tuple[Tensor, Tensor, Tensor]


def share_alive(share: float, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Inputs:
    """Normal q, k and v, with head 0 bent so that a random `share` of the keys get almost no votes."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, *shape, generator=generator, device=device)
    q[:, 0] /= 2
    k[:, 0] /= 2
    q[:, 0, :, 0] = 4
    k[:, 0, :, 0] = torch.where(torch.rand(shape[0], shape[2], generator=generator, device=device) < share, -4, 1)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def faint_votes(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Inputs:
    """The worst case: head 0 is so faint that every key stays alive, yet every other query votes on it."""
    q, k, v = torch.randn(3, *shape, generator=torch.Generator(device).manual_seed(0), device=device)
    for x in q, k:
        x[:, 0] *= (40 / shape[2]) ** 0.5  # F reaches about 16
    return q.to(dtype), k.to(dtype), v.to(dtype)


def trained(model: LanguageModel, books: Sequence[str], batch: int, heads: int, length: int) -> list[Inputs]:
    """Each layer's own q, k and v on windows spread over the books, with its heads repeated up to `heads`."""
    windows = [window for window in cut(model, books, length) if len(window) == length]
    if not windows:
        raise InputError(f"no text is {length} tokens long: bring a longer one")
    chosen = torch.stack([windows[(2 * row + 1) * len(windows) // (2 * batch)] for row in range(batch)])
    sights: list[Sight] = []
    model.features(inputs_for(model, chosen.to(model.device)), observer=sights.append)

    def repeated(x: Tensor) -> Tensor:
        return x[:, torch.arange(heads) % x.shape[1]].contiguous()

    return [(repeated(sight.q), repeated(sight.k), repeated(sight.v)) for sight in sights]
