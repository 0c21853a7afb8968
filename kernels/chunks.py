"""How the PyTorch paths keep their memory linear in length."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def run_chunk(step: Callable[..., T], *inputs: Any, alone: bool) -> T:
    """Call `step`. Unless it is the only chunk, autograd keeps its inputs alone and recomputes the rest."""
    if alone or not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)):
        return step(*inputs)
    from torch.utils.checkpoint import checkpoint

    result: T = checkpoint(step, *inputs, use_reentrant=False, preserve_rng_state=False)
    return result


def running_sum(start: Tensor, rows: Tensor, *, inclusive: bool) -> Tensor:
    """start [..., keys] plus the sums down rows [..., queries, keys].

    For a chunk's few rows, a product with a triangle of ones is several times faster than `cumsum`.
    """
    queries, keys = rows.shape[-2:]
    if queries == 1:
        return start.unsqueeze(-2) + rows if inclusive else start.unsqueeze(-2)
    flat = rows.reshape(-1, queries, keys)
    triangle = rows.new_ones(queries, queries).tril(0 if inclusive else -1).expand(len(flat), -1, -1)
    return torch.baddbmm(start.reshape(-1, 1, keys), triangle, flat).view_as(rows)
