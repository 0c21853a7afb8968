"""From a model whose keys fade to one that holds an exact share of its cache.

Training needs keys to fade, since a sudden death has no gradient. But a faded key takes as much memory as a fresh
one. So the served model has the same votes scaled down, and a low cut-off: a key keeps nearly its full weight until
it goes. The scale alone then decides how much is held.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from heedful.model.lm import LanguageModel
from heedful.model.selector import Selector
from heedful.training.evals.reader import Reader
from heedful.training.lm.scoring import tokens_at_once

TRIES = 6
SLACK = 0.02  # of the share asked for, which may go unused


@torch.no_grad()
def fit(
    model: LanguageModel, weights: Sequence[dict[str, Tensor]], windows: Tensor, keep: float, scale: float
) -> float:
    """Load the selectors' `weights`, scaled so that `keep` of the cache's bytes is held at the end of the windows.

    The search starts at `scale`. It takes several tries, since what one layer forgets changes the next one's votes.
    Returns the share that was reached, which is above `keep` if too many keys get no vote at all.
    """
    assert model.config.selector
    cutoff, entry = model.config.selector.cutoff, model.config.entry_share
    for _ in range(TRIES):
        load(model, weights, scale)
        history = torch.cat([_histories(model, batch) for batch in batches(model, windows)]).cpu().numpy()
        share = float((history <= cutoff).mean()) * entry
        edge = float(np.quantile(history, min(1, keep * (1 - SLACK / 2) / entry)))
        if keep * (1 - SLACK) <= share <= keep or not edge > 0:
            break
        scale *= cutoff / edge
    return share


@torch.no_grad()
def load(model: LanguageModel, weights: Sequence[dict[str, Tensor]], scale: float) -> None:
    """Every vote is multiplied by `scale`, and the weights are rounded as an adapter stores them."""
    for selector, given in zip(model.selectors(), weights, strict=True):
        size, scaled = cast(Selector, selector).split[0], {name: x.float().clone() for name, x in given.items()}
        for name in ("ballot.weight", "ballot.bias"):
            scaled[name][:size] *= scale
        selector.load_state_dict({name: weight.bfloat16() for name, weight in scaled.items()})


def batches(model: LanguageModel, windows: Tensor) -> Sequence[Tensor]:
    """Of windows [rows, length], few enough at a time to keep their caches whole."""
    rows = min(tokens_at_once(model) // windows.shape[1], Reader(model).rows(windows.shape[1]))
    return torch.split(windows.to(model.device), max(1, rows))


def _histories(model: LanguageModel, windows: Tensor) -> Tensor:
    model.features(windows, cache := model.new_cache(windows.shape[1]))
    return torch.cat([cast(Tensor, layer.history).flatten() for layer in cache.layers])
