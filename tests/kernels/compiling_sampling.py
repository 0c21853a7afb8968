"""Compile the sampling kernels for Hopper, and print their resources."""

import torch

from heedful.kernels.sampling import fused
from heedful.kernels.sampling.plain import Penalties, Settings
from tests.kernels.compiling import compiling_for, report


def launch_all(batch, tokens=49_152):
    logits, (rows, keys, early) = torch.zeros(batch, tokens), torch.zeros(3, batch, dtype=torch.int64)
    settings = Settings(*torch.ones(batch, len(Settings._fields)).T[..., None])
    for penalties in None, Penalties(rows, logits, logits, early, torch.zeros(tokens, dtype=torch.int8)):
        scores = fused.shape(logits, settings, penalties)
    fused.keep_leading(scores, scores, settings.top_p, settings.top_k)
    fused.keep_leading(scores, scores, settings.typical_p)
    fused.draw(scores, settings, torch.zeros(tokens, dtype=torch.int64), keys)


with compiling_for(90) as kernels:
    launch_all(64)
    first = set(kernels)
    launch_all(1)
report(kernels, first)
