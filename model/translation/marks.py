"""Putting tags, emoji, quotation marks and line breaks back between the words of a translation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from heedful.model.translation.masked import BREAK, CLOSE, LOOSE, OPEN
from heedful.model.translation.projection import Weights, divide


@dataclass(frozen=True)
class Mark:
    """Neighbouring marks, with the spaces around them."""

    offset: int  # in the source that the network reads
    masks: str
    text: str

    @property
    def nesting(self) -> int:
        return self.masks.count(OPEN) - self.masks.count(CLOSE)


def insert_marks(marks: Sequence[Mark], source: str, weights: Weights, gaps: Sequence[str]) -> list[str]:
    """The T + 1 `gaps` around the target's words, with the marks in them, in their order.

    The marks cut `source` into runs, and each target word joins the run that it attended to.
    weights: [T, source character].
    """
    runs = list(pairwise([0, *(mark.offset for mark in marks), len(source)]))
    affinity = np.stack([weights[:, start:stop].sum(1) for start, stop in runs], 1)
    # "voiture" in "une voiture <b>rouge</b>" has changed sides, and is at home anywhere outside the tag.
    depth = np.array([0, *accumulate(mark.nesting for mark in marks)])
    affinity += affinity @ (depth[:, None] == depth)
    edges = pairwise(["", *(mark.masks for mark in marks), ""])
    filled = [  # no empty link, and no empty line
        any(map(str.isalnum, source[start:stop]))
        and (OPEN in before or CLOSE in after or (BREAK in before and BREAK in after))
        for (start, stop), (before, after) in zip(runs, edges, strict=True)
    ]
    unspaced = np.array([gap != " " for gap in gaps])
    barred = np.array([unspaced & (BREAK in mark.masks) for mark in marks])
    for mark, avoid in zip(marks, barred, strict=True):  # only a tag may move to an end of the sentence
        avoid[0] |= mark.offset > 0 and mark.nesting <= 0
        avoid[-1] |= mark.offset < len(source) and (mark.nesting >= 0 or not source[-1].isalnum())
    placed: list[list[Mark]] = [[] for _ in gaps]
    for mark, gap in zip(marks, divide(affinity, filled, barred), strict=True):
        placed[gap].append(mark)
    return [_fill(gap, here) if here else gap for gap, here in zip(gaps, placed, strict=True)]


def _fill(gap: str, marks: list[Mark]) -> str:
    """The gap's space goes on the side where the source has it."""
    masks, text = "".join(mark.masks for mark in marks), "".join(mark.text for mark in marks)
    if BREAK in masks:
        return "".join(mark.text if BREAK in mark.masks else mark.text.strip(" ") for mark in marks)
    if " " in masks.strip(" "):
        return text if gap else text.strip(" ")
    left, right, text = masks[0] == " ", masks[-1] == " ", text.strip(" ")
    if left and (right or LOOSE in masks):
        return (gap or " ") + text + gap
    opens = left or (not right and sum(mark.nesting for mark in marks) > 0)
    return gap + text if opens else text + gap
