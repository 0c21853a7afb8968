"""Adapters: checkpoints that hold a converted model's selectors alone, and name the model that they belong to."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from heedful.model.config import Config
from heedful.model.errors import InputError
from heedful.model.lm_config import LMConfig, SelectorConfig

KIND = "adapter"
SAMPLED_ROWS = 32  # of each matrix, so that some fall on each of q, k and v
PROMPTING = {"bos", "end_tokens", "context", "max_context"}  # fields that change no layer's output


class Origin(Config):
    """Where a model was loaded from, and how to know it again."""

    source: str  # a hub id or a folder
    fingerprint: str
    architecture: dict[str, Any]

    @classmethod
    def of(cls, source: str, config: LMConfig, stored: Mapping[str, Sequence[Tensor]]) -> Self:
        architecture = config.model_dump(mode="json", exclude=PROMPTING, exclude_defaults=True)
        return cls(source=source, fingerprint=fingerprint(stored), architecture=architecture)

    def require(self, found: "Origin") -> None:
        """Refuse any other model than this one."""
        differences = [
            f"its {field} is {found.architecture.get(field, 'the default')}, "
            f"not {self.architecture.get(field, 'the default')}"
            for field in sorted(self.architecture | found.architecture)
            if self.architecture.get(field) != found.architecture.get(field)
        ]
        if self.fingerprint != found.fingerprint:
            differences.append("its weights differ")
        if differences:
            raise InputError(
                f"{found.source} is not the model that this adapter was trained on: {differences[0]}. "
                f"Name a copy of that one ({self.source}) with --base, or convert this one"
            )


class AdapterConfig(Config):
    base: Origin
    selector: SelectorConfig


def fingerprint(stored: Mapping[str, Sequence[Tensor]]) -> str:
    """A hash of every vector and of some rows of every matrix, as they are in the files.

    Training changes all the rows of a matrix that it changes at all. The numbers are rounded to bfloat16, so that
    a copy saved in float32 has the same hash.
    """
    digest = hashlib.sha256()
    for name in sorted(stored):
        first, rows = 0, sum(map(len, stored[name]))
        for part in stored[name]:  # the same rows however the matrix is cut up
            step = -(-rows // SAMPLED_ROWS) if part.ndim > 1 else 1
            sample, first = part[-first % step :: step], first + len(part)
            digest.update(sample.to(torch.bfloat16).contiguous().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()[:32]
