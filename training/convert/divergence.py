"""The KL divergence of a student from its teacher, a few rows at a time, so that the logits never all exist."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from heedful.training.lm.head_loss import CHUNK


@torch.no_grad()
def divergence(teacher: Tensor, student: Tensor, head: Tensor, compiled: bool = False) -> tuple[Tensor, Tensor]:
    """The mean KL(teacher ‖ student), and its gradient with respect to `student`.

    Args:
        teacher, student: [tokens, width], after the final norm.
        head: [vocabulary, width].
    """
    of_logits = _compiled() if compiled else _of_logits
    rows = 1 << max(CHUNK[head.device.type] // len(head), 1).bit_length() - 1
    losses, gradients = [], []
    for theirs, ours in zip(teacher.split(rows), student.split(rows), strict=True):
        loss, d_logits = of_logits(theirs @ head.T, (ours - theirs) @ head.T)
        losses.append(loss)
        gradients.append(d_logits @ head)
    return torch.cat(losses).mean(), torch.cat(gradients) / len(student)


def _of_logits(teacher: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """The student's logits are given as a change, which is small, and so loses little to 16 bits."""
    p, q = teacher.float().log_softmax(1), (teacher.float() + change).log_softmax(1)
    return (p.exp() * (p - q)).sum(1), (q.exp() - p.exp()).to(change.dtype)


@functools.cache
def _compiled() -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(_of_logits, fullgraph=True, dynamic=False)
