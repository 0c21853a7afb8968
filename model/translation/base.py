"""What every translator offers, whatever its network."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, overload

import sentencepiece
from torch import Tensor

from heedful.model.base import Model
from heedful.model.errors import InputError
from heedful.model.translation.task import BEAM_SIZE, Task


@dataclass(frozen=True)
class Alignment:
    """What a translator attended to while it wrote one sentence. Row i is the step that produced target token i."""

    source_tokens: list[str]
    target_tokens: list[str]
    weights: Tensor  # [layers, heads, target, source], float32 on the CPU; each row sums to 1


class Translator(Model):
    """A subclass translates and aligns single sentences. `translate` builds whole documents on that."""

    kind = "translator"
    longest_sentence: ClassVar[int] = 100  # characters; a longer sentence is cut into clauses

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

    def knows(self, character: str) -> bool:
        """Whether the network has a token for `character`. A word with one that it lacks is left as it is."""
        return not self._tokens or character in self._tokens

    def prefers_lowercase(self, word: str) -> bool:
        """Whether the network knows `word` in small letters only, and would take it for a name with a capital."""
        return f"▁{word.lower()}" in self._tokens and f"▁{word}" not in self._tokens

    @functools.cached_property
    def _tokens(self) -> frozenset[str]:
        if not (file := self.tokenizer_file()):
            return frozenset()
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=file)
        return frozenset(map(tokenizer.id_to_piece, range(len(tokenizer))))

    @overload
    def translate(  # type: ignore[overload-overlap]
        self, texts: str, *, source: str | None = ..., target: str | None = ..., format: str = ..., beam_size: int = ...
    ) -> str: ...

    @overload
    def translate(
        self,
        texts: Iterable[str],
        *,
        source: str | None = ...,
        target: str | None = ...,
        format: str = ...,
        beam_size: int = ...,
    ) -> list[str]: ...

    def translate(
        self,
        texts: str | Iterable[str],
        *,
        source: str | None = None,
        target: str | None = None,
        format: str = "text",
        beam_size: int = BEAM_SIZE,
    ) -> str | list[str]:
        """Translate a text, or each of several, keeping layout, placeholders and tags.

        source, target: language codes, needed only where the model has a choice. `source` may be "auto".
        format: "text" (Markdown too), "html", or "lines" for text in which no sentence runs over a line break.
        """
        if isinstance(texts, str):
            return self.translate([texts], source=source, target=target, format=format, beam_size=beam_size)[0]
        texts = list(texts) if isinstance(texts, Iterable) else [texts]
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"expected a string or a list of strings, and found {type(text).__name__}")
        return [result.text for result in Task([self], texts, source, target, format, beam_size).run()]
