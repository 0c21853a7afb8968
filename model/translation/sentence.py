"""One sentence on its way through a network that may write anything.

The network reads the sentence without its marks, and with a stand-in for each kept word. Whatever it writes,
`Sentence.restore` puts every kept thing back exactly once.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import regex

from heedful.model.translation.marks import Mark, insert_breaks, insert_marks
from heedful.model.translation.masked import BREAK, CLOSE, INVISIBLE, MARKS, MASKS, OPEN, WORD, Masked
from heedful.model.translation.projection import Align, diagonal, word_attention, words_of
from heedful.model.translation.standins import StandIns

ENDINGS = ".!?…,;:"

_MARK_RUN = regex.compile(rf" ?[{MARKS}][ {MARKS}]*+")
_SPACES = regex.compile(r"[^\S\n]+")
_LETTERS = regex.compile(r"\p{L}+")
_TIDY = str.maketrans({"’": "'", "…": "..."} | dict.fromkeys(INVISIBLE, ""))


class Sentence:
    def __init__(self, masked: Masked, prefers_lowercase: Callable[[str], bool]) -> None:
        self.stand_ins = StandIns(masked.text)
        self._marks: list[Mark] = []
        self._breaks: list[Mark] = []
        self._escape = masked.escape
        # Networks know little of capitals, so they read a shouted sentence as an ordinary one.
        self._shouted = masked.text.isupper() and sum(map(str.isalpha, masked.text)) > 4
        text = ""
        masked = replace(masked, text=_SPACES.sub(" ", masked.text))
        parts = list(masked.cut(offset for run in _MARK_RUN.finditer(masked.text) for offset in run.span()))
        for index, part in enumerate(parts):
            if index % 2:
                self._note(part, len(text))
                text += " " * _divides(parts[index - 1].text[-1:], part.text, parts[index + 1].text[:1])
                continue
            words = part.text.translate(_TIDY)
            if self._shouted:
                words = words.lower() if text else words.capitalize()
            for kept in part.kept:
                words = words.replace(WORD, self.stand_ins.add(kept), 1)
            text += words
        stem = text.rstrip(ENDINGS + " ")
        self._ending = text[len(stem) :].strip().replace("...", "…" if "…" in masked.text else "...")
        self._capital = text[0].isupper()
        if self._ending in ("", ",", ";", ":"):
            text = _as_label(stem, prefers_lowercase)
        self.text = text  # what the network reads

    def restore(self, translation: str, language: str, align: Align) -> str:
        """The translation as it is written out. `align` is called only if something has to be placed."""
        target = self._end(translation, language)
        if not (self.stand_ins.kept or self._marks or self._breaks):
            return self._write(target)
        attention = partial(word_attention, align, self.text)
        target = self.stand_ins.mend(self.text, target, attention)
        kept = self.stand_ins.locate(target)
        spans = words_of(target, whole=kept)
        words = [kept[span] if span in kept else self._write(target[slice(*span)]) for span in spans]
        gaps = ["", *(self._escape(target[left[1] : right[0]]) for left, right in pairwise(spans)), ""]
        if self._breaks:  # even lines matter more than the exact word
            gaps = insert_breaks(self._breaks, diagonal(self.text, spans), gaps)
        if self._marks:
            gaps = insert_marks(self._marks, self.text, attention(target, spans), gaps)
        return "".join(gap + word for gap, word in zip(gaps, [*words, ""], strict=True))

    def _note(self, run: Masked, offset: int) -> None:
        """Line breaks are placed on their own, so that one beside a tag does not hold the tag back."""
        found = list(zip(run.masks, run.kept, strict=True))
        self._breaks += [Mark(offset, mask, (kept,)) for mask, kept in found if mask == BREAK]
        if others := tuple(kept for mask, kept in found if mask != BREAK):
            self._marks.append(Mark(offset, run.text.replace(BREAK, " "), others))

    def _write(self, words: str) -> str:
        return self._escape(words.upper() if self._shouted else words)

    def _end(self, translation: str, language: str) -> str:
        """On one line, never empty, and ending as the source does: a heading gains no full stop."""
        target = regex.sub(rf"(?:[^\S\u00a0\u202f]|[{MASKS}])+", " ", translation).strip() or self.text
        if self._capital:
            target = target[0].upper() + target[1:]
        foreign_stop = not self._ending and regex.match(r"\p{Sentence_Terminal}", self.text[-1])
        if self._ending in (".", "?", "!") or foreign_stop:
            return target
        space = "\u00a0" if language == "fr" and self._ending.startswith(("?", "!", ";", ":")) else ""
        return (regex.sub(rf"(?r)[\s{ENDINGS}。]+$", "", target, count=1) or target) + space + self._ending


def _as_label(text: str, prefers_lowercase: Callable[[str], bool]) -> str:
    """A heading or label without the capitals that make "Price" or "Open The Door" look like names."""
    words = _LETTERS.findall(text)
    if not words or not prefers_lowercase(words[0]):
        return text
    title_case = all(word[0].isupper() for word in words if len(word) > 3)
    return _LETTERS.sub(
        lambda word: word[0].lower() if word[0].istitle() and prefers_lowercase(word[0]) else word[0],
        text,
        count=0 if title_case else 1,
    )


def _divides(before: str, masks: str, after: str) -> bool:
    """Whether a space takes the place of the marks between two characters. <b>H</b>ello is one word."""
    if not before or not after or after in ",.)":
        return False
    if any(map(str.isspace, masks)):
        return True
    between_words = (before.isalnum() or before in WORD + ENDINGS) and (after.isalnum() or after == WORD)
    return between_words and (bool(masks.strip(OPEN + CLOSE)) or not (before + after).isalnum())
