"""Putting tags, emoji, quotation marks and line breaks back between the words of a translation.

Both functions take and return the T + 1 gaps around the target's T words. Marks cut the source into runs, and each
target word joins the run on which most of its `weights` [T, source character] lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from heedful.model.translation.masked import CLOSE, LOOSE, OPEN
from heedful.model.translation.projection import Weights, divide


@dataclass(frozen=True)
class Mark:
    """A line break, or other marks that stand together, with the spaces around them."""

    offset: int  # in the source that the network reads
    masks: str
    kept: tuple[str, ...]

    @property
    def nesting(self) -> int:
        return self.masks.count(OPEN) - self.masks.count(CLOSE)


def insert_breaks(breaks: Sequence[Mark], weights: Weights, gaps: Sequence[str]) -> list[str]:
    """Each break takes the place of a space, and no line is left empty, as far as there are spaces enough."""
    barred = np.array([[gap != " " for gap in gaps]] * len(breaks))
    placed = _by_gap(breaks, divide(_affinity(breaks, weights), [True] * (len(breaks) + 1), barred), len(gaps))
    return ["".join(mark.kept[0] for mark in here) or gap for gap, here in zip(gaps, placed, strict=True)]


def insert_marks(marks: Sequence[Mark], source: str, weights: Weights, gaps: Sequence[str]) -> list[str]:
    """The marks keep their order, so tags stay nested."""
    affinity = _affinity(marks, weights)
    # "voiture" in "une voiture <b>rouge</b>" has changed sides, and is at home anywhere outside the tag.
    depth = np.array([0, *accumulate(mark.nesting for mark in marks)])
    affinity += affinity @ (depth[:, None] == depth)
    filled = [  # no empty link
        any(map(str.isalnum, source[before.offset : after.offset])) and (OPEN in before.masks or CLOSE in after.masks)
        for before, after in pairwise([Mark(0, "", ()), *marks, Mark(len(source), "", ())])
    ]
    barred = np.zeros((len(marks), len(gaps)), bool)
    for mark, avoid in zip(marks, barred, strict=True):  # only a tag may move to an end of the sentence
        avoid[0] = mark.offset > 0 and mark.nesting <= 0
        avoid[-1] = mark.offset < len(source) and (mark.nesting >= 0 or not source[-1].isalnum())
    placed = _by_gap(marks, divide(affinity, filled, barred), len(gaps))
    return [_fill(gap, here) if here else gap for gap, here in zip(gaps, placed, strict=True)]


def _affinity(marks: Sequence[Mark], weights: Weights) -> Weights:
    """[T, run]."""
    return np.stack([run.sum(1) for run in np.split(weights, [mark.offset for mark in marks], 1)], 1)


def _by_gap(marks: Sequence[Mark], places: Sequence[int], gaps: int) -> list[list[Mark]]:
    placed: list[list[Mark]] = [[] for _ in range(gaps)]
    for mark, place in zip(marks, places, strict=True):
        placed[place].append(mark)
    return placed


def _fill(gap: str, marks: list[Mark]) -> str:
    """The gap's space or line break goes where the source has a space: before, among or after the marks."""
    masks, kept = "".join(mark.masks for mark in marks), (text for mark in marks for text in mark.kept)
    first, *others = ("".join(next(kept) for _ in group) for group in masks.split())
    left, right = masks[0] == " ", masks[-1] == " "
    if others:
        return " " * (left and bool(gap)) + first + gap + " ".join(others) + " " * (right and bool(gap))
    if left and (right or LOOSE in masks):
        return " " + first + gap
    opens = left or (not right and sum(mark.nesting for mark in marks) > 0)
    return gap + first if opens else first + gap
