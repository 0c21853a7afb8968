"""Made-up pairs that teach what a corpus of short, tidy sentences doesn't.

A translator must copy names and numbers that it has never seen, take headings and labels, which lack a capital or a
full stop, and keep going through a long sentence. Each rewrite changes both sides alike.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Sequence

from heedful.model.translation.standins import NAMES
from heedful.training.translation.pairs import Pair

_WORD = re.compile(r"\w+")
_COPYABLE = re.compile(r"(?<![\w'’-])(?:\d+|[A-Z][a-z]{2,}|[a-z]{5,})(?![\w-])")
_ENDING = re.compile(r"\s*[.!?]$")
_FRAMES = ["{0} {1}", "{1} {0}", "{0} ({1})", "({0})", "{1}: {0}", "{0}..."]  # a sentence, and something to copy


class Augmenter:
    def __init__(self, pairs: Sequence[Pair], seed: int) -> None:
        self._random = random.Random(seed)
        self._pairs = pairs
        # A word's count away from the start of a sentence tells whether it needs its capital.
        self._inner = [Counter(word for pair in pairs for word in _WORD.findall(pair[side])[1:]) for side in (0, 1)]
        self._words: list[str] = [word for counts in self._inner for word in counts if word.isalpha()] or ["name"]
        self._names: list[tuple[Pair, str]] = []
        self._numbers: list[tuple[Pair, str]] = []
        self._others: list[tuple[Pair, str]] = []
        for pair in pairs:
            left, right = (_COPYABLE.findall(side) for side in pair)
            for word in left:
                if word in right and left.count(word) == right.count(word):
                    kind = self._numbers if word.isdigit() else self._names if word.istitle() else self._others
                    kind.append((pair, word))

    def make(self, count: int) -> list[Pair]:
        return [self._rewrite() for _ in range(count)]

    def _rewrite(self) -> Pair:
        short = self._chance(0.15)  # the corpus's shortest sentences are the nearest thing it has to a label
        pair = (
            min(self._random.choices(self._pairs, k=40), key=lambda pair: len(pair[0])) if short else self._sentence()
        )
        while not short and self._chance(0.25):
            pair = self._join(pair, self._sentence())
        if self._chance(0.9 if short else 0.25):
            pair = self._without_ending(pair)
        if self._chance(0.16) and (lowered := self._without_capital(pair))[0] != pair[0]:
            pair = lowered
        if self._chance(0.08):
            frame, filler = self._random.choice(_FRAMES), self._copy()
            pair = frame.format(pair[0], filler), frame.format(pair[1], filler)
        if self._chance(0.005):
            pair = (self._random.choice([self._number, self._stand_in])(),) * 2
        return pair

    def _sentence(self) -> Pair:
        """A pair from the corpus, often with a word that both sides share swapped for a new one."""
        kind = self._random.choices([self._names, self._numbers, self._others, []], [36, 12, 17, 35])[0]
        if not kind:
            return self._random.choice(self._pairs)
        (source, target), word = self._random.choice(kind)
        new = self._number() if kind is self._numbers else self._copy()
        source, target = (_COPYABLE.sub(lambda m: new if m[0] == word else m[0], side) for side in (source, target))
        return source, target

    def _join(self, first: Pair, second: Pair) -> Pair:
        """Two sentences as one, or side by side."""
        gap = " "
        if first[0].endswith(".") and first[1].endswith(".") and self._chance(0.85):
            first, second = self._without_ending(first), self._without_capital(second)
            gap = self._random.choices([", ", "; ", " - "], [8, 1, 1])[0]
        return first[0] + gap + second[0], first[1] + gap + second[1]

    def _without_ending(self, pair: Pair) -> Pair:
        return _ENDING.sub("", pair[0]) or pair[0], _ENDING.sub("", pair[1]) or pair[1]

    def _without_capital(self, pair: Pair) -> Pair:
        source, target = (
            text[0].lower() + text[1:]
            if (word := _WORD.match(text)) and inner[word[0].lower()] > inner[word[0]]
            else text
            for text, inner in zip(pair, self._inner, strict=True)
        )
        return source, target

    def _copy(self) -> str:
        """Something that stays the same in translation."""
        return self._random.choices([self._name, self._number, self._code, self._stand_in], [46, 24, 10, 20])[0]()

    def _stand_in(self) -> str:
        """What the network reads in the place of a placeholder or an address."""
        return self._random.choice(NAMES)

    def _name(self) -> str:
        first, second = self._random.choices(self._words, k=2)
        middle = "".join(self._random.choices(string.ascii_lowercase, k=self._random.randint(0, 2)))
        name = first[: self._random.randint(1, 5)] + middle + second[-self._random.randint(1, 5) :]
        if any(inner[name.lower()] for inner in self._inner):  # a real word must still be translated
            name += self._random.choice(string.ascii_lowercase)
        return name.capitalize() + (" " + self._name() if self._chance(0.15) else "")

    def _number(self) -> str:
        """Runs of one digit are the hardest to copy, so zeros are common."""
        length = self._random.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 8])
        rest = self._random.choices(string.digits, [self._random.choice([1, 1, 40])] + [1] * 9, k=length)
        number = self._random.choice("123456789") + "".join(rest)
        if self._chance(0.1):
            number = f"{int(number):,}".replace(",", self._random.choice(", "))
        while self._chance(0.15):
            number += self._random.choice("..,:/-") + "".join(self._random.choices(string.digits, k=2))
        return self._random.choice(["{}"] * 30 + ["{}%", "{} €", "${}", "#{}"]).format(number)

    def _code(self) -> str:
        letters = self._random.choice([string.ascii_uppercase, string.ascii_letters + string.digits])
        return "".join(self._random.choices(letters, k=self._random.randint(2, 5)))

    def _chance(self, share: float) -> bool:
        return self._random.random() < share
