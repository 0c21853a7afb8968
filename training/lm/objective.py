"""A language model's training loss on one micro-batch."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from heedful.model.lm import LanguageModel
from heedful.model.steps import Pass
from heedful.training.lm.head_loss import head_loss

RunBlock = Callable[[nn.Module, Tensor, Pass], tuple[Tensor, list[Tensor]]]

VARIANTS = 256  # compiled blocks in a process: one for each operator and shape of batch


def run_block(block: nn.Module, x: Tensor, step: Pass) -> tuple[Tensor, list[Tensor]]:
    """The block's output, and its memory loss if it has one. Nothing here tells one layer from another."""
    step = replace(step, memory=None if step.memory is None else [])
    return block(x, step), step.memory or []


@functools.cache
def compiled_block() -> RunBlock:
    """Compiled once for all layers, and for all of the process's runs."""
    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")  # a compiled norm is fused anyway
    compiled = torch.compile(run_block, fullgraph=True, dynamic=False)
    limits = torch._dynamo.config.patch(recompile_limit=VARIANTS, accumulated_recompile_limit=VARIANTS)
    run: RunBlock = limits(compiled)
    return run


def precision(device: torch.device) -> torch.autocast:
    """bfloat16 on a GPU, over weights that stay in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False)


def losses(model: LanguageModel, batch: Tensor, *, skip: bool, measure: bool, run: RunBlock) -> Tensor:
    """The text's loss, and the memory loss if `measure`. `batch` is [windows, 2, length]: inputs and targets."""
    inputs, targets = batch.unbind(1)
    dtype, held = torch.bfloat16 if batch.is_cuda else torch.float32, []
    step = model.new_pass(0, inputs.shape[1], memory=[] if measure else None, skip=skip)
    with precision(batch.device):
        x = model.embed(inputs, step).to(dtype)
        for block in model.blocks:
            x, memory = run(block, x, step)
            held += memory
        features = model.final_norm(x.float()).to(dtype)  # the fused norm wants its weight's type
    text = head_loss(features.flatten(0, 1), model.head, targets.flatten())
    return torch.stack([text, torch.stack(held).mean() if held else torch.zeros_like(text)])
