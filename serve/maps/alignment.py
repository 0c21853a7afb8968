"""A translator's subject: target by source, with a block for each sentence, since each is translated alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from heedful.kernels.maps.trace import Work
from heedful.model.errors import InputError
from heedful.model.translation.base import Alignment, Translator
from heedful.model.translation.document import Document, assemble
from heedful.model.translation.languages import Pair, choose_pair
from heedful.model.translation.masked import Masked
from heedful.model.translation.task import BEAM_SIZE, Search, Translated, translate_batch
from heedful.serve.errors import naming
from heedful.serve.maps.options import MapOptions
from heedful.serve.maps.store import Store, digest
from heedful.serve.maps.subjects import Blocks

MAX_CHARACTERS = 50_000
BATCH = 8  # sentences in a piece of work


def read_alignment(model: Translator, text: str, options: MapOptions, store: Store) -> Work[Blocks]:
    for field, given in ("text", text), ("target", options.target or ""):
        if len(given) > MAX_CHARACTERS:
            raise InputError(f"{field}: it has {len(given):,} characters, and a translator maps {MAX_CHARACTERS:,}")
    with naming("languages"):
        pair, _ = choose_pair(model.pairs, *(options.languages or model.pairs[0]), lambda: text)
        if pair not in model.pairs:
            raise InputError(f"there is nothing to translate from {pair[0]} to {pair[1]}")
    return store.fetch((model, digest(text, options.target, pair)), lambda: _align(model, text, options.target, pair))


def _align(model: Translator, text: str, target: str | None, pair: Pair) -> Work[Blocks]:
    if target is None:
        found, target = yield from _translate(model, text, pair)
    else:
        found = yield from _compare(model, text, target, pair)
    rows = [token for each in found for token in each.target_tokens]
    columns = [token for each in found for token in each.source_tokens]
    return Blocks(model.kind, [each.weights for each in found], rows, columns, target=target)


def _translate(model: Translator, text: str, pair: Pair) -> Work[tuple[list[Alignment], str]]:
    """What the network read and wrote for each sentence, and the whole translation, both as /translate has them."""
    with naming("text"):
        parts = Document(text).split(pair, model.longest_sentence, model.knows)
    sentences = [part for part in parts if isinstance(part, Masked)]
    if not sentences:
        raise InputError("text: it holds no words that this model can translate")
    witness, distinct = _Witness(model), list(dict.fromkeys(sentences))
    done: dict[Masked, Translated] = {}
    search = Search(witness, pair, BEAM_SIZE, wanted=1, attention=1)
    for first in range(0, len(distinct), BATCH):
        batch = distinct[first : first + BATCH]
        done.update(zip(batch, translate_batch(search, batch), strict=True))
        yield
    found = [witness.seen[_tokens_of(done[masked].attention or {})] for masked in sentences]
    return found, assemble(parts, {masked: each.texts for masked, each in done.items()})


class _Witness(Translator):
    """Keeps each whole alignment, of which a translation reports only the top."""

    def __init__(self, model: Translator) -> None:
        super().__init__()
        self._model = model
        self.seen: dict[tuple[tuple[str, ...], ...], Alignment] = {}

    def translate_sentences(
        self, sentences: Sequence[str], pair: Pair, beam_size: int, count: int = 1
    ) -> list[list[str]]:
        return self._model.translate_sentences(sentences, pair, beam_size, count)

    def align(self, source: str, target: str, pair: Pair) -> Alignment:
        found = self._model.align(source, target, pair)
        self.seen[_tokens_of(vars(found))] = found
        return found


def _tokens_of(fields: Mapping[str, Any]) -> tuple[tuple[str, ...], ...]:
    return tuple(fields["source_tokens"]), tuple(fields["target_tokens"])


def _compare(model: Translator, text: str, target: str, pair: Pair) -> Work[list[Alignment]]:
    """Sentence by sentence if both have as many, and otherwise as one."""
    sources, targets = _sentences("text", text, pair[0]), _sentences("target", target, pair[1])
    paired, found = len(sources) == len(targets) > 1, []
    with naming(
        f"text has {len(sources)} sentences and target {len(targets)}" + ", so each is read as one" * (not paired)
    ):
        for source, written in zip(sources, targets, strict=True) if paired else [(text, target)]:
            found.append(model.align(" ".join(source.split()), " ".join(written.split()), pair))
            yield
    return found


def _sentences(field: str, text: str, language: str) -> list[str]:
    with naming(field):
        if not text.strip():
            raise InputError("it is empty")
        parts = Document(text).split((language, language), MAX_CHARACTERS, lambda character: True)
    return [part.reveal() for part in parts if isinstance(part, Masked)]
