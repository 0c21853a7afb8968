"""Small language models with random weights."""

import functools

import torch

from heedful.model.lm import LanguageModel
from heedful.model.lm_config import LMConfig, SelectorConfig
from heedful.model.text.tokenizer import Tokenizer

TEXT = [
    "The red lantern glows at the harbour gate, and the owls hunt at dusk.",
    "Snow is very cold. Who has the key? Ask the keeper of the lantern.",
    "A long road runs north from the orchard to the sea.",
]
FOREIGN = {"qk_norm": False, "key_shift": False, "embedding_norm": False}  # fields that only our own models have


@functools.cache
def tiny_tokenizer():
    return Tokenizer.train(TEXT * 4, 384)


def tiny_lm(*operators, seed=0, **fields):
    """Every matrix, bias and gain by channel is random, so that each shapes the logits."""
    tokenizer = tiny_tokenizer()
    shape = {"vocab_size": len(tokenizer), "layers": 3, "width": 32, "hidden": 48, "heads": 4, "head_dim": 16}
    config = LMConfig(**shape | {"context": 64, "operators": operators or ("selective",)} | fields)
    torch.manual_seed(seed)
    model = LanguageModel(config, tokenizer)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=2 * weight.shape[1] ** -0.5)
        elif name.endswith(("bias", "_gain")) or (config.norm == "layer" and "norm" in name):
            weight.data += 0.3 * torch.randn_like(weight)
    return model.place(torch.device("cpu"))


def tiny_converted(model=None, *, size=8, cutoff=6.0, **fields):
    """Random selectors on `model` or a tiny one. Keys last from a few tokens to thousands, and longer in layer 0."""
    model = model or tiny_lm("softmax", **FOREIGN | {"positions": "rope", "kv_heads": 2} | fields)
    torch.manual_seed(1)
    for layer, selector in enumerate(model.add_selectors(SelectorConfig(size=size, hidden=12, cutoff=cutoff))):
        selector.requires_grad_(False)
        selector.norm.weight += 0.3 * torch.randn(model.config.width)
        selector.ballot.weight.normal_(std=model.config.width**-0.5)
        selector.rate.weight.normal_(std=0.3)
        selector.rate.bias.fill_(2.0 if layer else 1.2)
    return model.place(model.device, model.dtype)
