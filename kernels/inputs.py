"""What the operators share: checking their inputs, and choosing between Triton and PyTorch.

Shapes, here and in every kernel: q is [batch, heads, queries, head_dim], and k and v are
[batch, kv_heads, keys, head_dim]. The last query lines up with the last key, so the first
`past = keys - queries` keys come from a cache.
"""

from importlib.util import find_spec

import torch
from torch import Tensor

MAX_HEAD_DIM = 128
HAS_TRITON = find_spec("triton") is not None


def backend(device: torch.device) -> str:
    """What runs the operators on `device`: "triton" or "pytorch"."""
    return "triton" if device.type == "cuda" and HAS_TRITON else "pytorch"


def sum_dtype(x: Tensor) -> torch.dtype:
    """The type of sums and histories. Sixteen bits overflow, or flush to zero, on long inputs."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def checked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, cast as autocast asks, or a ValueError that says what is wrong with them."""
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "expected q [batch, heads, queries, head_dim], and k and v [batch, kv_heads, keys, head_dim]"
    elif q.numel() == 0 or k.numel() == 0:
        problem = "no dimension may be empty"
    elif q.shape[1] % k.shape[1]:
        problem = "the query heads must be a multiple of the key heads"
    elif q.shape[2] > k.shape[2]:
        problem = "every query needs its own key, so there can't be more queries than keys"
    elif q.shape[3] > MAX_HEAD_DIM:
        problem = f"head_dim can be at most {MAX_HEAD_DIM}"
    else:
        problem = ""
    if problem:
        raise ValueError(f"{problem}; got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}")
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point() or q.itemsize < 2:
        raise ValueError(f"q, k and v must share one floating-point type; got {q.dtype}, {k.dtype} and {v.dtype}")
    return q, k, v


def is_fused(q: Tensor) -> bool:
    return backend(q.device) == "triton" and q.dtype != torch.float64


def starting_history(history: Tensor | None, q: Tensor, k: Tensor, *, per_head: bool) -> Tensor | None:
    """The history of every key before the first query: as given for cached keys, and zero for new ones.

    If none is given it stays None, which spares the kernels a copy and a gradient.
    """
    past = k.shape[2] - q.shape[2]
    shape = (*q.shape[: 1 + per_head], past)
    if history is None and past == 0:
        return None
    if history is None or history.shape != shape or history.device != q.device:
        got = "none" if history is None else f"{list(history.shape)} on {history.device}"
        raise ValueError(f"{past} keys precede the first query, so history must be {list(shape)}; got {got}")
    return torch.nn.functional.pad(history.to(sum_dtype(q)), (0, q.shape[2]))


def own_history(history: Tensor | None, q: Tensor, k: Tensor, *, per_head: bool) -> Tensor:
    """A contiguous copy to add to, of a history or of its gradient. None stands for zeros."""
    if history is None:
        return q.new_zeros(*q.shape[: 1 + per_head], k.shape[2], dtype=sum_dtype(q))
    return history.clone(memory_format=torch.contiguous_format)
