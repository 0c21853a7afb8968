"""What the needle evaluation plants and asks. No training recipe may use any of it."""

from dataclasses import dataclass
from typing import Literal, get_args

Setting = Literal["filler", "natural", "distractors"]
SETTINGS: tuple[Setting, ...] = get_args(Setting)
CHOICES = 8
NAMES = ("Zorblax", "Quenmir", "Valdruk", "Hespiro", "Morgveth", "Tulnax", "Brindlow", "Oskavar")
FILLER = ("The grass is green.", "The sky is blue.", "The sun is yellow.", "Here we go.", "There and back again.")


@dataclass(frozen=True)
class Wording:
    opening: str  # of a fact, up to its keyword; the question is the same words
    keywords: tuple[str, ...]

    def question(self, name: str) -> str:
        return self.opening.format(name)

    def fact(self, name: str, keyword: int) -> str:
        return f"{self.question(name)} {self.keywords[keyword]}."


WORDINGS = {
    "keyword": Wording(  # about equally common in novels, and one token each for the shipped models and GPT-2
        "The secret word of {} is", ("lantern", "marble", "thunder", "velvet", "basket", "saddle", "anchor", "pistol")
    ),
    "passkey": Wording(
        "The pass key of {} is", ("48213", "90576", "17394", "62058", "35841", "79625", "24907", "83160")
    ),
}
