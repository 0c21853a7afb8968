"""BLEU and chrF, for any translator."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from heedful.model.translation.base import Translator
from heedful.training.translation.pairs import Pair


@dataclass(frozen=True)
class Scores:
    bleu: float
    chrf: float
    signatures: tuple[str, str]  # sacreBLEU's record of how each was computed


class HeldOut:
    """A sentence that appears several times is translated once, and scored against all of its translations."""

    def __init__(self, languages: tuple[str, str], pairs: Sequence[Pair]) -> None:
        references: dict[str, list[str]] = {}
        for source, target in pairs:
            references.setdefault(source, []).append(target)
        self.languages, self.sources = languages, list(references)
        # None marks a missing reference. An empty string would count as a short one, and lift the brevity penalty.
        self._streams = list(zip_longest(*references.values()))

    def translate(self, model: Translator, beam_size: int) -> list[str]:
        """By the path that users' texts take, sentence splitting and placeholders included."""
        source, target = self.languages
        return model.translate(self.sources, source=source, target=target, beam_size=beam_size)

    def score(self, translations: Sequence[str], lowercase: bool = False) -> Scores:
        from sacrebleu.metrics.bleu import BLEU
        from sacrebleu.metrics.chrf import CHRF

        bleu = BLEU(lowercase=lowercase, force=True, trg_lang="zh" if self.languages[1].startswith("zh") else "")
        chrf = CHRF(lowercase=lowercase)
        return Scores(
            bleu.corpus_score(translations, self._streams).score,
            chrf.corpus_score(translations, self._streams).score,
            (str(bleu.get_signature()), str(chrf.get_signature())),
        )
