"""Names and numbers that the network reads in the place of kept words, since translators copy those."""

from collections.abc import Callable
from itertools import chain, count, pairwise

import numpy as np
import regex

from heedful.model.translation.projection import Span, Weights, words_of

NAMES = ("Tom", "Bob", "Ken", "Jim", "Sam", "Ted", "Dan", "Kim")

_NUMERIC = regex.compile(
    r"(?i)(?:\W?\d[\W\d]*|[IVX]+|%[^%]{0,50}[difu]|\W{1,3}(?:n|num|number|\w{0,20}count|total)\W{0,3})"
)
_POSITIONAL = regex.compile(r"%(?!\d+\$|\()[^%{]*[a-zX@]|\{(?:[:!][^{}]*)?\}")  # %s and {} are filled in order


class StandIns:
    """Those of one sentence. None of them occurs in the sentence already."""

    def __init__(self, sentence: str) -> None:
        self.kept: dict[str, str] = {}  # by stand-in
        taken = "".join(filter(str.isalnum, sentence)).casefold()
        self._names = (name for name in chain(NAMES, (f"X{n}" for n in count(10))) if name.casefold() not in taken)
        self._numbers = (number for number in map(str, count(37, 6)) if number not in taken)

    def add(self, kept: str) -> str:
        stand_in = next(self._numbers if _NUMERIC.fullmatch(kept) else self._names)
        self.kept[stand_in] = kept
        return stand_in

    def mistakes(self, target: str) -> int:
        """How many of them `target` loses or repeats."""
        return sum(len(_find(stand_in, target)) != 1 for stand_in in self.kept)

    def mend(self, source: str, target: str, attention: Callable[[str, list[Span]], Weights]) -> str:
        """`target` with each of them exactly once. A lost one replaces its miscopy, or goes between its neighbours."""
        for stand_in in self.kept:
            for start, stop in reversed(_find(stand_in, target)[1:]):
                target = target[:start].removesuffix(" ") + " " * target[stop : stop + 1].isalnum() + target[stop:]
        lost = [stand_in for stand_in in self.kept if not _find(stand_in, target)]
        if not lost:
            return target
        words = words_of(target)
        weights = attention(target, words)
        pieces = [target[start:stop] for start, stop in words] + [""]
        gaps = [target[left[1] : right[0]] for left, right in pairwise([(0, 0), *words])] + [""]
        for stand_in in lost:
            start = source.find(stand_in)
            before, on, after = (part.sum(1) for part in np.split(weights, [start, start + len(stand_in)], 1))
            word = pieces[best := int(on.argmax())]
            alike = word.isdigit() if stand_in.isdigit() else word.isalpha() and word.istitle()
            if on[best] > 0.5 and alike and word not in source:  # Thomas for Tom
                pieces[best] = f" {stand_in}" + " " * (not gaps[best + 1] and pieces[best + 1][:1].isalnum())
            else:
                gap = int(np.append(0, (before - after).cumsum()).argmax())
                gaps[gap] += f" {stand_in}" + " " * (bool(gaps[gap]) or pieces[gap][:1].isalnum())
        return regex.sub(" +", " ", "".join(map(str.__add__, gaps, pieces))).strip()

    def locate(self, target: str) -> dict[Span, str]:
        """What belongs in each stand-in's place in a mended `target`, from left to right."""
        found = sorted((_find(stand_in, target)[0], kept) for stand_in, kept in self.kept.items())
        positional = iter([kept for kept in self.kept.values() if _POSITIONAL.match(kept)])
        return {span: next(positional) if _POSITIONAL.match(kept) else kept for span, kept in found}


def _find(stand_in: str, text: str) -> list[Span]:
    return [match.span() for match in regex.finditer(rf"(?<![\p{{Latin}}\d]){stand_in}(?![\p{{Latin}}\d])", text)]
