"""A document as sentences to translate and layout to copy."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import regex

from heedful.model.errors import InputError
from heedful.model.translation.languages import SAMPLE, Pair
from heedful.model.translation.markup import read_html
from heedful.model.translation.masked import MASKS, Masked
from heedful.model.translation.placeholders import hide_placeholders, restyle_quotes, unknown_hider
from heedful.model.translation.plaintext import read_lines, read_text
from heedful.model.translation.splitting import peel, split_sentences

READERS = {"text": read_text, "html": read_html, "lines": read_lines}

_SURROGATE = regex.compile(r"\p{Cs}")
_UNMASK = str.maketrans(dict.fromkeys(MASKS, " "))


class Document:
    """A text with its paragraphs found, which takes no knowledge of its language or its translator."""

    def __init__(self, text: str, format: str = "text") -> None:
        if format not in READERS:
            raise InputError(f"format: expected one of {', '.join(READERS)}, got {format[:20]!r}")
        if surrogate := _SURROGATE.search(text):
            raise InputError(f"character {surrogate.start() + 1} of the text is not valid Unicode")
        self._parts = [part if isinstance(part, str) else _prepare(part) for part in READERS[format](text)]

    def prose(self) -> str:
        """The first words, without markup, code or addresses."""
        paragraphs = [part.text for part in self._parts if isinstance(part, Masked) and part.text][:SAMPLE]
        return " ".join(" ".join(paragraphs)[: 4 * SAMPLE].translate(_UNMASK).split())

    def split(self, pair: Pair, longest: int, knows: Callable[[str], bool]) -> list[str | Masked]:
        """The sentences and the layout, in order, for a translator that `knows` some characters."""
        characters = set().union(*(part.text for part in self._parts if isinstance(part, Masked)))
        hide_unknown = unknown_hider(characters, knows)
        parts: list[str | Masked] = []
        for part in self._parts:
            if isinstance(part, str):
                parts.append(part)
                continue
            for sentence in split_sentences(restyle_quotes(part, pair[1]), pair[0], longest):
                parts += peel(hide_unknown(sentence))
        return parts


def assemble(parts: Sequence[str | Masked], translations: Mapping[Masked, Sequence[str]], rank: int = 0) -> str:
    """The document with each sentence's translation of that rank, or its best if it has fewer."""
    choices = ([part] if isinstance(part, str) else translations[part] for part in parts)
    return "".join(texts[rank if rank < len(texts) else 0] for texts in choices)


def _prepare(paragraph: Masked) -> Masked:
    paragraph = hide_placeholders(paragraph)
    return replace(paragraph, text=unicodedata.normalize("NFC", paragraph.text))
