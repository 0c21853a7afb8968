"""From a model whose keys fade to one that holds an exact share of its cache.

Training needs keys to fade, since a sudden death has no gradient. But a faded key takes as much memory as a fresh
one. So the served model has the same votes scaled down, and a low cut-off: a key keeps nearly its full weight until
it goes. The scale alone then decides how much is held. Layers that look facts up get a scale of their own.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from heedful.model.lm import LanguageModel
from heedful.model.selector import Selector
from heedful.training.convert.planting import Inventor
from heedful.training.convert.preset import ConvertPreset
from heedful.training.evals.reader import Reader
from heedful.training.lm.scoring import tokens_at_once

Weights = dict[str, Tensor]  # of one selector

TRIES = 6
SAVED, MARGIN = 0.8, 1.5  # the share of facts to save, and room for the fit that follows
SLACK = 0.02  # of the share asked for, which may go unused


def harden(
    model: LanguageModel, weights: Sequence[Weights], windows: Tensor, inventor: Inventor, preset: ConvertPreset
) -> float:
    """Give `model` the student's `weights`, fitted on held-out windows [rows, length]. Returns the share it holds."""
    fit(model, weights, windows, preset.keep, preset.selector.cutoff / preset.lasts)
    rng, planted, marks = np.random.default_rng(0), windows.numpy().copy(), torch.zeros_like(windows, dtype=torch.bool)
    for window, marked in zip(planted[:, 1:], marks[:, 1:], strict=True):  # after any BOS
        window[:], places = inventor.open_with_facts(window, rng)
        marked[places] = True
    weights = reprieve(model, torch.from_numpy(planted), marks, preset.soft_cutoff / preset.lasts)
    return fit(model, weights, windows, preset.keep, 1)


@torch.no_grad()
def fit(model: LanguageModel, weights: Sequence[Weights], windows: Tensor, keep: float, scale: float) -> float:
    """Load the selectors' `weights`, scaled so that `keep` of the cache's bytes is held at the end of the windows.

    The search starts at `scale`. It takes several tries, since what one layer forgets changes the next one's votes.
    Returns the share that was reached. It can be above `keep`, as when too many keys get no vote at all.
    """
    assert model.config.selector
    cutoff, entry = model.config.selector.cutoff, model.config.entry_share
    for _ in range(TRIES):
        load(model, weights, scale)
        history = _histories(model, windows).numpy()
        share = float((history <= cutoff).mean()) * entry
        edge = float(np.quantile(history, min(1, keep * (1 - SLACK / 2) / entry)))
        if keep * (1 - SLACK) <= share <= keep or not edge > 0:
            break
        scale *= cutoff / edge
    return share


@torch.no_grad()
def reprieve(model: LanguageModel, windows: Tensor, marks: Tensor, most: float) -> list[Weights]:
    """The selectors' weights, with slower votes in the layers that drop facts only a little too soon.

    A head that looks a fact up attends so sharply that it still finds a faded one, so training lets facts fade beyond
    the served cut-off. In training, keys lasted `most` times as long as they do in `model`.

    Args:
        windows, marks: [rows, length]: ids, and where their planted facts are.
    """
    assert model.config.selector
    faded, weights = _histories(model, windows)[:, marks] / model.config.selector.cutoff, []
    for selector, facts in zip(model.selectors(), faded, strict=True):
        stretch = max(1, MARGIN * min(most, float(facts.quantile(SAVED)))) if facts.median() <= most else 1
        weights.append(_scaled(selector, selector.state_dict(), 1 / stretch))
    return weights


@torch.no_grad()
def load(model: LanguageModel, weights: Sequence[Weights], scale: float) -> None:
    """Every vote is multiplied by `scale`, and the weights are rounded as an adapter stores them."""
    for selector, given in zip(model.selectors(), weights, strict=True):
        selector.load_state_dict({name: x.bfloat16() for name, x in _scaled(selector, given, scale).items()})


def batches(model: LanguageModel, windows: Tensor) -> Sequence[Tensor]:
    """Of windows [rows, length], few enough at a time to keep their caches whole."""
    rows = min(tokens_at_once(model) // windows.shape[1], Reader(model).rows(windows.shape[1]))
    return torch.split(windows.to(model.device), max(1, rows))


def _scaled(selector: nn.Module, weights: Weights, scale: float) -> Weights:
    """The rows that make q are multiplied, and with them the votes."""
    scaled = {name: weight.to(torch.float32, copy=True) for name, weight in weights.items()}
    for name in ("ballot.weight", "ballot.bias"):
        scaled[name][: cast(Selector, selector).split[0]] *= scale
    return scaled


def _histories(model: LanguageModel, windows: Tensor) -> Tensor:
    """[layers, rows, length] on the host, at the end of the windows."""
    parts = []
    for batch in batches(model, windows):
        model.features(batch, cache := model.new_cache(batch.shape[1]))
        parts.append(torch.stack([cast(Tensor, layer.history) for layer in cache.layers]).cpu())
    return torch.cat(parts, 1)
