"""From texts to batches of sentences, and from their translations back to texts."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from heedful.model.errors import InputError
from heedful.model.translation.document import Document, assemble
from heedful.model.translation.figures import hide_figures, loses_figures
from heedful.model.translation.languages import Detection, Pair, choose_pair
from heedful.model.translation.masked import Masked
from heedful.model.translation.projection import Weights
from heedful.model.translation.sentence import Sentence

if TYPE_CHECKING:
    from heedful.model.translation.base import Translator

BEAM_SIZE = 4
MAX_BEAM_SIZE = 16


class Search(NamedTuple):
    """What the sentences of one batch have in common."""

    translator: "Translator"
    pair: Pair
    beam_size: int
    wanted: int  # translations a sentence
    attention: int  # source positions to report for each target token


class Translated(NamedTuple):
    """One sentence."""

    texts: list[str]  # the best first
    attention: dict[str, Any] | None


@dataclass(frozen=True)
class Result:
    """One text."""

    text: str
    alternatives: list[str]
    detection: Detection | None
    attention: list[dict[str, Any]]  # an entry a sentence


class Task:
    """Texts split into sentences. Pass each entry of `work` to `translate_batch`, in any portions, then `finish`."""

    def __init__(
        self,
        translators: Sequence["Translator"],
        texts: Sequence[str],
        source: str | None = None,
        target: str | None = None,
        format: str = "text",
        beam_size: int = BEAM_SIZE,
        alternatives: int = 0,
        attention: int = 0,
    ) -> None:
        if not isinstance(beam_size, int) or not 1 <= beam_size <= MAX_BEAM_SIZE:
            raise InputError(f"the beam size must be a whole number from 1 to {MAX_BEAM_SIZE}, not {beam_size!r}")
        by_pair: dict[Pair, Translator] = {}
        for translator in translators:
            for pair in translator.pairs:
                by_pair.setdefault(pair, translator)
        self._alternatives = alternatives
        self._documents: list[tuple[list[str | Masked], Search | None, Detection | None]] = []
        sentences: dict[Search, dict[Masked, None]] = {}
        for text in texts:
            document = Document(text, format)
            pair, detection = choose_pair(list(by_pair), source, target, document.prose)
            if pair not in by_pair:  # already in the target language
                self._documents.append(([text], None, detection))
                continue
            search = Search(by_pair[pair], pair, max(beam_size, alternatives + 1), alternatives + 1, attention)
            parts = document.split(pair, search.translator.longest_sentence, search.translator.knows)
            self._documents.append((parts, search, detection))
            sentences.setdefault(search, {}).update((part, None) for part in parts if isinstance(part, Masked))
        # Each sentence once, and similar lengths together, so that little of a batch is padding.
        self.work = {search: sorted(found, key=lambda each: len(each.text)) for search, found in sentences.items()}

    def finish(self, translated: Mapping[Search, Sequence[Translated]]) -> list[Result]:
        """A result per text, from a translation per sentence of `work`."""
        done = {search: dict(zip(self.work[search], translated[search], strict=True)) for search in self.work}
        results = []
        for parts, search, detection in self._documents:
            found = [(part, done[search][part]) for part in parts if search and isinstance(part, Masked)]
            texts = {part: sentence.texts for part, sentence in found}
            best, *others = dict.fromkeys(assemble(parts, texts, rank) for rank in range(self._alternatives + 1))
            results.append(Result(best, others, detection, [each.attention for _, each in found if each.attention]))
        return results

    def run(self) -> list[Result]:
        return self.finish({search: translate_batch(search, sentences) for search, sentences in self.work.items()})


def translate_batch(search: Search, batch: Sequence[Masked]) -> list[Translated]:
    """A sentence whose translation loses a number or a bracket is translated again, with those set aside."""
    found = _candidates(search, batch)
    lossy = [masked for masked, (sentence, texts) in found.items() if loses_figures(sentence.text, texts[0])]
    again = _candidates(search, map(hide_figures, lossy))
    found.update((masked, again[hide_figures(masked)]) for masked in lossy)
    return [_restore(search, *found[masked]) for masked in batch]


def _candidates(search: Search, batch: Iterable[Masked]) -> dict[Masked, tuple[Sentence, list[str]]]:
    sentences = {masked: Sentence(masked, search.translator.prefers_lowercase) for masked in batch}
    found = {}
    # With stand-ins, the whole beam is asked for: a lower translation may keep one that the best has lost.
    for stand_ins, count in ((False, search.wanted), (True, search.beam_size)):
        if group := {masked: each for masked, each in sentences.items() if bool(each.stand_ins.kept) == stand_ins}:
            texts = [sentence.text for sentence in group.values()]
            beams = search.translator.translate_sentences(texts, search.pair, search.beam_size, count)
            for (masked, sentence), beam in zip(group.items(), beams, strict=True):
                found[masked] = sentence, sorted(beam, key=sentence.stand_ins.mistakes)[: search.wanted] or [""]
    return found


def _restore(search: Search, sentence: Sentence, candidates: list[str]) -> Translated:
    @functools.cache
    def align(source: str, target: str) -> tuple[list[str], list[str], Weights]:
        alignment = search.translator.align(source, target, search.pair)
        return alignment.source_tokens, alignment.target_tokens, alignment.weights.mean((0, 1)).double().numpy()

    best, *others = candidates
    chosen = [best, *(other for other in others if not loses_figures(sentence.text, other))]
    texts = [sentence.restore(translation, search.pair[1], align) for translation in chosen]
    if not search.attention:
        return Translated(texts, None)
    source_tokens, target_tokens, weights = align(sentence.text, best)
    positions = (-weights).argsort(1, kind="stable")[:, : search.attention]
    top = [
        {"positions": at.tolist(), "weights": row[at].round(5).tolist()}
        for row, at in zip(weights, positions, strict=True)
    ]
    return Translated(texts, {"source_tokens": source_tokens, "target_tokens": target_tokens, "attention": top})
