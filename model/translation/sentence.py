"""One sentence on its way through a network that may write anything.

The network reads the sentence without its marks, and with a name in the place of each kept word. Whatever it writes,
`Sentence.restore` puts every kept thing back exactly once, and the marks in their original order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, chain, count, pairwise

import numpy as np
import regex

from heedful.model.translation import projection
from heedful.model.translation.masked import BREAK, CLOSE, MARKS, MASKS, OPEN, WORD, Masked
from heedful.model.translation.placeholders import LETTER, compile_pattern
from heedful.model.translation.projection import Span, Weights

NAMES = ("Tom", "Bob", "Ken", "Jim", "Sam", "Ted", "Dan", "Kim")  # translators copy names
ENDINGS = ".!?…,;:"

_MARK_RUN = regex.compile(rf"(?<!\h)\h*+[{MARKS}][\h{MARKS}]*+")
_TIDY = str.maketrans("’", "'", "\u00ad\u200b\ufeff")
_UNIT = compile_pattern(rf"(?i:\b(?:[cdjlmnst]|qu)['’](?=\w)) | {LETTER}++(?:['’.,\-]{LETTER}++)*+ | \S")
_POSITIONAL = regex.compile(r"%(?!\d+\$|\()[^%{]*[a-zX@]|\{(?:[:!][^{}]*)?\}")  # %s and {} are filled in order

Align = Callable[[str, str], tuple[list[str], list[str], Weights]]  # source tokens, target tokens, [target, source]


@dataclass(frozen=True)
class _Mark:
    """Neighbouring marks, with the spaces around them."""

    offset: int  # in what the network reads
    masks: str
    text: str

    @property
    def nesting(self) -> int:
        return self.masks.count(OPEN) - self.masks.count(CLOSE)


class Sentence:
    def __init__(self, masked: Masked) -> None:
        self._escape = masked.escape
        self._marks: list[_Mark] = []
        self._kept: dict[str, str] = {}  # by stand-in
        # Networks know little of capitals, so they read a shouted sentence as an ordinary one.
        self._shouted = masked.text.isupper() and len(regex.findall(r"\p{L}", masked.text)) > 4
        taken = "".join(filter(str.isalnum, masked.text)).casefold()
        names = (name for name in chain(NAMES, (f"X{n}" for n in count(10))) if name.casefold() not in taken)
        text = ""
        parts = list(masked.cut(offset for run in _MARK_RUN.finditer(masked.text) for offset in run.span()))
        for index, part in enumerate(parts):
            if index % 2:
                self._marks.append(_Mark(len(text), part.text, part.reveal()))
                text += " " * _divides(parts[index - 1].text, part.text, parts[index + 1].text)
                continue
            words = regex.sub(r"\s+", " ", part.text.translate(_TIDY))
            if self._shouted:
                words = words.lower() if text else words.capitalize()
            for kept in part.kept:
                self._kept[name := next(names)] = kept
                words = words.replace(WORD, name, 1)
            text += words
        # The end of a clause, or "?!", is read as the end of a plain sentence, and put back afterwards.
        stem = text.rstrip(ENDINGS + " ")
        self._ending = text[len(stem) :].strip()
        self.text = stem if self._ending in (",", ";", ":") else text  # what the network reads

    @property
    def has_stand_ins(self) -> bool:
        return bool(self._kept)

    def mistakes(self, translation: str) -> int:
        """How many stand-ins `translation` loses or repeats."""
        return sum(len(_find(name, translation)) != 1 for name in self._kept)

    def restore(self, translation: str, language: str, align: Align) -> str:
        """The translation as it is written out. `align` is called only if something has to be placed."""
        target = self._end(translation if translation.strip() else self.text, language)
        if not self._kept and not self._marks:
            return self._write(target)
        target = self._mend(target, align)
        found = sorted((_find(name, target)[0], name) for name in self._kept)
        units = _units(target, [span for span, _ in found])
        kept = dict(zip((span for span, _ in found), self._in_order([name for _, name in found]), strict=True))
        words = [kept[unit] if unit in kept else self._write(target[slice(*unit)]) for unit in units]
        gaps = ["", *(self._escape(target[left[1] : right[0]]) for left, right in pairwise(units)), ""]
        placed: dict[int, list[_Mark]] = {}
        for mark, gap in zip(self._marks, self._place(target, units, gaps, align), strict=True):
            placed.setdefault(gap, []).append(mark)
        for gap, marks in placed.items():
            gaps[gap] = _fill(gaps[gap], marks, gap > 0)
        return "".join(gap + word for gap, word in zip(gaps, [*words, ""], strict=True))

    def _write(self, words: str) -> str:
        return self._escape(words.upper() if self._shouted else words)

    def _end(self, target: str, language: str) -> str:
        """On one line, and ending as the source does."""
        target = regex.sub(rf"(?:[^\S\u00a0\u202f]|[{MASKS}])+", " ", target).strip() or self.text
        if self._ending in (".", "?", "!") or regex.match(r"\p{Sentence_Terminal}", self.text[-1]) and not self._ending:
            return target
        space = "\u00a0" if language == "fr" and self._ending.startswith(("?", "!", ";", ":")) else ""
        return (regex.sub(rf"(?r)[\s{ENDINGS}。]+$", "", target, count=1) or target) + space + self._ending

    def _mend(self, target: str, align: Align) -> str:
        """`target` with each stand-in once. A lost one goes where the attention on it was greatest."""
        for name in self._kept:
            for start, stop in reversed(_find(name, target)[1:]):
                target = target[:start].removesuffix(" ") + " " * target[stop : stop + 1].isalnum() + target[stop:]
        lost = [name for name in self._kept if not _find(name, target)]
        if not lost:
            return target
        units = _units(target, [])
        weights = self._attention(target, units, align)
        pieces = {unit: target[slice(*unit)] for unit in units}
        for name in lost:
            start = self.text.find(name)
            share = weights[:, start : start + len(name)].sum(1)
            unit = units[int(share.argmax())]
            word = pieces[unit]
            # Thomas for Tom: a new name, written while looking at the old one
            renamed = share.max() > 0.5 and word.isalpha() and word.istitle() and word not in self.text
            pieces[unit] = name if renamed else f" {name}" + " " * word[0].isalnum() + word
        starts = [0, *(stop for _, stop in units)]
        mended = "".join(target[gap : unit[0]] + pieces[unit] for gap, unit in zip(starts, units, strict=False))
        return regex.sub(" +", " ", mended).strip()

    def _in_order(self, names: list[str]) -> list[str]:
        """What the stand-ins stand for. Placeholders without a name or number keep their order."""
        positional = iter([kept for kept in self._kept.values() if _POSITIONAL.match(kept)])
        return [next(positional) if _POSITIONAL.match(self._kept[name]) else self._kept[name] for name in names]

    def _attention(self, target: str, units: list[Span], align: Align) -> Weights:
        """[target word, source character]. A faint diagonal settles ties."""
        source_tokens, target_tokens, weights = align(self.text, target)
        characters = projection.spread(source_tokens, self.text, list(pairwise(range(len(self.text) + 1))))
        weights = projection.spread(target_tokens, target, units).T @ weights @ characters
        shares: Weights = weights / np.maximum(weights.sum(1, keepdims=True), 1e-9)
        return 0.9 * shares + 0.1 * projection.diagonal(self.text, units)

    def _place(self, target: str, units: list[Span], gaps: list[str], align: Align) -> list[int]:
        """The gap for each mark. The marks cut the source into runs, and each target word joins one of them."""
        if not self._marks:
            return []
        only_breaks = all(mark.masks.isspace() for mark in self._marks)  # even lines matter more than the exact word
        weights = projection.diagonal(self.text, units) if only_breaks else self._attention(target, units, align)
        runs = list(pairwise([0, *(mark.offset for mark in self._marks), len(self.text)]))
        affinity = np.stack([weights[:, start:stop].sum(1) for start, stop in runs], 1)
        # "voiture" in "une voiture <b>rouge</b>" has changed sides, and is at home anywhere outside the tag.
        depth = np.array([0, *accumulate(mark.nesting for mark in self._marks)])
        affinity += affinity @ (depth[:, None] == depth)
        words = [any(map(str.isalnum, self.text[start:stop])) for start, stop in runs]
        inside = [
            OPEN in before or CLOSE in after or BREAK in before + after
            for before, after in pairwise(["", *(mark.masks for mark in self._marks), ""])
        ]
        unspaced = np.array([gap != " " for gap in gaps])
        barred = np.array([unspaced & (BREAK in mark.masks) for mark in self._marks])
        return projection.divide(affinity, np.logical_and(words, inside).tolist(), barred)


def _find(name: str, text: str) -> list[Span]:
    return [match.span() for match in regex.finditer(rf"(?<![\p{{Latin}}\d]){name}(?![\p{{Latin}}\d])", text)]


def _units(text: str, whole: list[Span]) -> list[Span]:
    """The words and signs of `text`. Each span in `whole` is one of them."""
    edges = pairwise([0, *chain.from_iterable(whole), len(text)])
    return [unit.span() for start, stop in edges for unit in _UNIT.finditer(text, start, stop)]


def _divides(before: str, masks: str, after: str) -> bool:
    """Whether a space takes the place of a run of marks. <b>H</b>ello is one word."""
    if not before or not after or after[0] in ",.)":
        return False
    between_words = (before[-1].isalnum() or before[-1] in WORD + ENDINGS) and (after[0].isalnum() or after[0] == WORD)
    return any(map(str.isspace, masks)) or (
        between_words and (bool(masks.strip(OPEN + CLOSE)) or WORD in before[-1] + after[0])
    )


def _fill(gap: str, marks: list[_Mark], after_word: bool) -> str:
    """Marks in a gap between two words. The gap's space goes on the side where the source has it."""
    masks, text = "".join(mark.masks for mark in marks), "".join(mark.text for mark in marks)
    body = masks.strip(" ")
    if any(map(str.isspace, body)):
        spaced = bool(gap)
        return text if spaced else text.strip(" ")
    left, right = masks[0] == " ", masks[-1] == " "
    if left and right:
        return (gap or " " * after_word) + text.strip(" ") + gap
    opens = left or (not right and sum(mark.nesting for mark in marks) > 0)
    return gap + text.strip(" ") if opens else text.strip(" ") + gap
