"""The output head and the cross-entropy together, a few rows at a time, so that the logits never all exist."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from heedful.kernels.inputs import is_fused
from heedful.kernels.linear import linear

CHUNK = {"cpu": 2**22, "cuda": 2**28}  # logits that exist at once
ROWS = 8192  # in a chunk at most; more are no faster
IGNORED = -100  # as in `cross_entropy`
ALIGN = 64  # tensor cores are several times slower on a vocabulary such as GPT-2's 50,257


def head_loss(features: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The mean of `cross_entropy(features @ head.T, targets)`, computed in the type of `features`.

    Args:
        features: [tokens, width].
        head: [vocabulary, width].
        targets: [tokens]. One that is `IGNORED` counts as a loss of zero, so a token's weight is always the same.
    """
    with torch.autocast(features.device.type, enabled=False):
        loss: Tensor = _HeadLoss.apply(features, head, targets.contiguous())  # type: ignore[no-untyped-call]
    return loss


class _HeadLoss(torch.autograd.Function):
    """The gradients are found in the forward pass, while a chunk's logits are there, so nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        vocab_size, fused = len(head), is_fused(features)
        scored, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)
        features = features * scored  # which takes the other rows out of the head's gradient
        weight = pad(head.to(features.dtype), (0, 0, 0, -vocab_size % ALIGN if fused else 0))
        rows = min(ROWS, 1 << max(CHUNK[features.device.type] // len(weight), 1).bit_length() - 1)
        d_features, d_head, losses = torch.empty_like(features), torch.zeros_like(head), []
        for x, dx, wanted in zip(features.split(rows), d_features.split(rows), targets.split(rows), strict=True):
            logits = linear(x, weight)
            if fused:
                from heedful.kernels.cross_entropy import overwrite_with_gradient

                losses.append(overwrite_with_gradient(logits, wanted, vocab_size))
            else:
                losses.append(_overwrite_with_gradient(logits, wanted))
            torch.mm(logits, weight, out=dx)
            d_head += (logits.T @ x)[:vocab_size]
            del logits  # before the next chunk's are made
        ctx.save_for_backward(d_features.mul_(scored), d_head)
        return (torch.cat(losses) * scored[:, 0]).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        d_features, d_head = ctx.saved_tensors
        scale = d_loss / len(d_features)
        return d_features * scale, d_head * scale, None


def _overwrite_with_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """`kernels.cross_entropy` in PyTorch."""
    logs, targets = logits.log_softmax(1, dtype=torch.float32), targets[:, None]
    wanted = logs.gather(1, targets)
    logits.copy_(logs.exp_().scatter_(1, targets, wanted.expm1()))
    return -wanted[:, 0]
