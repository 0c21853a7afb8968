"""What a map is of. Each kind of model has its own subject, and `draw` does what they have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from heedful.kernels.maps.grid import Cells, Grid, View
from heedful.kernels.maps.trace import Work
from heedful.model.bags.classifier import BagClassifier
from heedful.serve.errors import GenerationError
from heedful.serve.maps.options import MapOptions
from heedful.serve.maps.result import AttentionMap


class Subject:
    kind: str
    layers: int
    heads: int
    query_tokens: list[str]
    key_tokens: list[str]
    facts: dict[str, Any]  # the answer's fields that only this kind of model has

    def pooled(self, layer: int, view: View, heads: list[int], grid: Grid) -> Work[Tensor]:
        """[heads, rows, columns]."""
        raise NotImplementedError

    def deaths(self, layer: int) -> Work[tuple[Tensor, float | None]]:
        """The position at which each key died, and the bound that it passed."""
        raise NotImplementedError


class Blocks(Subject):
    """A map that is known already: weights [layers, heads, queries, keys] in blocks along the diagonal."""

    def __init__(
        self, kind: str, blocks: Sequence[Tensor], query_tokens: list[str], key_tokens: list[str], **facts: Any
    ) -> None:
        self.kind, self.query_tokens, self.key_tokens, self.facts = kind, query_tokens, key_tokens, facts
        self.layers, self.heads = blocks[0].shape[:2]
        self._blocks = blocks
        self.nbytes = sum(block.nbytes for block in blocks) + 64 * (len(query_tokens) + len(key_tokens))

    def pooled(self, layer: int, view: View, heads: list[int], grid: Grid) -> Work[Tensor]:
        cells, query, key = Cells(grid, len(heads), torch.device("cpu")), 0, 0
        for block in self._blocks:
            cells.add(block[layer, heads], query, key + torch.arange(block.shape[3]))
            query, key = query + block.shape[2], key + block.shape[3]
            yield
        return cells.finish(view)


def bag_subject(model: BagClassifier, digits: NDArray[np.uint8]) -> Blocks:
    """One query, the bag, with a key for each image."""
    result = model.classify_prepared([digits])[0]
    weights, numbers = torch.tensor(result.weights).view(1, 1, 1, -1), [str(number) for number in range(len(digits))]
    return Blocks(model.kind, [weights], ["bag"], numbers, label=result.label)


def draw(subject: Subject, options: MapOptions) -> Work[AttentionMap]:
    lengths = len(subject.query_tokens), len(subject.key_tokens)
    plan = options.plan((subject.layers, subject.heads, *lengths))
    queries, keys = ((axis.start, axis.stop) for axis in (plan.grid.queries, plan.grid.keys))
    values, deaths = np.empty((len(plan.layers), len(plan.heads), *plan.grid.shape), np.float32), {}
    for layer in sorted(plan.layers):  # in the order of the replay
        cells = yield from subject.pooled(layer, options.view, plan.heads, plan.grid)
        if not cells.isfinite().all():
            raise GenerationError(f"layer {layer} gave numbers that are not finite; check the weights, or use float32")
        values[plan.layers.index(layer)] = cells.cpu().numpy()
        if options.view == "history":
            deaths[layer] = yield from subject.deaths(layer)

    found: dict[str, Any] = subject.facts | {"history" if deaths else "weights": values}
    if deaths:
        found["died_at"] = np.stack([deaths[layer][0][slice(*keys)].cpu().numpy() for layer in plan.layers])
        found["eviction_bounds"] = [deaths[layer][1] for layer in plan.layers]
    if options.tokens:
        found |= {"query_tokens": subject.query_tokens[slice(*queries)], "key_tokens": subject.key_tokens[slice(*keys)]}
    return AttentionMap(
        kind=subject.kind, view=options.view, layers=plan.layers, heads=plan.heads, queries=queries, keys=keys,
        query_length=lengths[0], key_length=lengths[1], pooling=plan.grid.pooling, **found,
    )  # fmt: skip
