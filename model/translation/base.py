"""What every translator offers, whatever its network."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from heedful.model.base import Model


@dataclass(frozen=True)
class Alignment:
    """What a translator attended to while it wrote one sentence. Row i is the step that produced target token i."""

    source_tokens: list[str]
    target_tokens: list[str]
    weights: Tensor  # [layers, heads, target, source], float32 on the CPU; each row sums to 1


class Translator(Model):
    kind = "translator"

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The (source, target) language codes that it translates."""
        raise NotImplementedError

    def translate_sentences(
        self, sentences: Sequence[str], pair: tuple[str, str], beam_size: int, count: int = 1
    ) -> list[list[str]]:
        """For each sentence, up to `count` translations, the best first. Neighbours don't affect each other."""
        raise NotImplementedError

    def align(self, source: str, target: str, pair: tuple[str, str]) -> Alignment:
        """The attention with which this model reads `source` when it writes `target`."""
        raise NotImplementedError
