"""From a family's mapping to a model on its device, one weight at a time."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful.model.adapter import Origin
from heedful.model.base import check_shapes
from heedful.model.errors import InputError
from heedful.model.families.family import Family
from heedful.model.lm import LanguageModel
from heedful.model.lm_config import LMConfig
from heedful.model.text.tokenizer_files import open_tokenizer

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16


def assemble(
    family: Family,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype | None,
    tokenizer_source: str | os.PathLike[str] | None,
    bos: bool | int | None,
    source: str | None = None,
) -> LanguageModel:
    """The weights go from the mapped files straight to their place: no second copy of them is ever held.

    `source` is the name by which an adapter would find this model again.
    """
    parts = family.weights(folder)
    tokenizer = family.tokenizer(folder) if tokenizer_source is None else open_tokenizer(tokenizer_source)
    if bos is True and tokenizer.bos is None:
        raise InputError("the tokenizer has no BOS of its own, so --bos needs a token's id")
    fields = family.config.model_dump() | family.prompting(folder, tokenizer) | ({} if bos is None else {"bos": bos})
    try:
        with torch.device("meta"), _Uninitialised():
            model = LanguageModel(LMConfig.parse(fields), tokenizer)
    except (RuntimeError, TypeError) as error:  # sizes that overflow
        raise InputError(f"config.json is not valid: {str(error).splitlines()[0]}") from None
    check_shapes(model, {name: _joined_shape(name, tensors) for name, tensors in parts.items()})
    dtype, weights = dtype or model.default_dtype(device), {}
    for name, empty in model.state_dict().items():
        weight = torch.empty(empty.shape, device=device, dtype=dtype)
        for rows, part in zip(weight.split([len(part) for part in parts[name]]), parts[name], strict=True):
            rows.copy_(part)
        weights[name] = family.arrange(name, weight)
    model.load_state_dict(weights, assign=True)
    model.origin = Origin.of(source, model.config, parts) if source and not model.config.selector else None
    return model.place(device, dtype)


def _joined_shape(name: str, parts: Sequence[Tensor]) -> list[int]:
    for part in parts:
        if part.dtype not in FLOATS:
            raise InputError(f"{name} is stored as {part.dtype}, and quantised weights are not supported")
        if not part.ndim or part.shape[1:] != parts[0].shape[1:]:
            return list(part.shape)
    return [sum(map(len, parts)), *parts[0].shape[1:]]


class _Uninitialised(TorchFunctionMode):
    """Skips the filling of new weights. Even on the meta device, it would take a second to import what does it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        return torch.empty(args[2], device="meta") if func is torch.linspace else func(*args, **kwargs or {})
