"""Several models on one copy of the weights."""

import copy
from typing import cast

from heedful.model.lm import Block, LanguageModel
from heedful.model.lm_config import SelectorConfig


def twin(model: LanguageModel) -> LanguageModel:
    """New modules around the same tensors, but for the selectors', which are copied."""
    own = set(model.selectors().parameters())
    shared = [model.tokenizer, *(weight for weight in model.parameters() if weight not in own)]
    return copy.deepcopy(model, {id(part): part for part in shared})


def with_selectors(original: LanguageModel, selector: SelectorConfig) -> LanguageModel:
    model = twin(original)
    model.add_selectors(selector)
    return model


def without_selectors(converted: LanguageModel) -> LanguageModel:
    model = twin(converted)
    model.config = model.config.model_copy(update={"operators": ("softmax",), "selector": None})
    for block in model.blocks:
        layer = cast(Block, block).attention
        layer.config, layer.operator, layer.selector = model.config, "softmax", None
    return model
