"""A translator's subject: target by source, with a block for each sentence, since each is translated alone."""

from heedful.kernels.maps.trace import Work
from heedful.model.errors import InputError
from heedful.model.translation.base import Alignment, Translator
from heedful.model.translation.document import Document, assemble
from heedful.model.translation.languages import Pair, choose_pair
from heedful.model.translation.masked import Masked
from heedful.model.translation.task import BEAM_SIZE, Search, translate_batch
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
        sentences, target = yield from _translated(model, text, pair)
    else:
        sentences = _paired(text, target, pair)
    found: list[Alignment] = []
    for source, written in sentences:
        found.append(model.align(" ".join(source.split()), " ".join(written.split()), pair))
        yield
    rows = [token for each in found for token in each.target_tokens]
    columns = [token for each in found for token in each.source_tokens]
    return Blocks(model.kind, [each.weights for each in found], rows, columns, target=target)


def _translated(model: Translator, text: str, pair: Pair) -> Work[tuple[list[tuple[str, str]], str]]:
    """Each sentence beside its translation, and the whole translation, as /translate gives it."""
    with naming("text"):
        parts = Document(text).split(pair[0], model.longest_sentence, model.knows)
    sentences = [part for part in parts if isinstance(part, Masked)]
    if not sentences:
        raise InputError("text: it holds no words that this model can translate")
    search, distinct, texts = Search(model, pair, BEAM_SIZE, 1, 0), list(dict.fromkeys(sentences)), {}
    for first in range(0, len(distinct), BATCH):
        batch = distinct[first : first + BATCH]
        texts |= {masked: each.texts for masked, each in zip(batch, translate_batch(search, batch), strict=True)}
        yield
    return [(masked.reveal(), texts[masked][0]) for masked in sentences], assemble(parts, texts)


def _paired(text: str, target: str, pair: Pair) -> list[tuple[str, str]]:
    """Sentence by sentence if both have as many, and otherwise as one."""
    sources, targets = _sentences("text", text, pair[0]), _sentences("target", target, pair[1])
    return list(zip(sources, targets, strict=True)) if len(sources) == len(targets) > 1 else [(text, target)]


def _sentences(field: str, text: str, language: str) -> list[str]:
    with naming(field):
        if not text.strip():
            raise InputError("it is empty")
        parts = Document(text).split(language, MAX_CHARACTERS, lambda character: True)
    return [part.reveal() for part in parts if isinstance(part, Masked)]
