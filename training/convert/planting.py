"""Things to be needed much later. Ordinary text seldom needs one far token, so alone it teaches forgetting them all.

The wording here must share nothing with the evaluation's, in `training/evals/facts.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator

from heedful.model.text.tokenizer import Tokenizer
from heedful.training.evals.texts import continuing
from heedful.training.lm.tokens import Tokens

T = TypeVar("T")

FORMS = (
    "{name}'s {thing} was {value}.",
    "{name}'s {thing} is {value}.",
    "For {name}, the {thing} is {value}.",
    "The {thing} that {name} chose was {value}.",
    "The {word} {thing} for {name} will be {value}.",
    "{name} wrote down a {thing}: {value}.",
    "Note that {name} goes by {value}.",
    "Our {word} {thing} is {value}.",
    "My {thing} in {name} is {value}, by the way.",
    "In {name} they call a {word} {value}.",
    "{name} has the {thing} {value}.",
    "One {thing} given to {name} is {value}.",
    "The {word} {thing} is {value}.",
    "{name} {thing}: {value}.",
    "{name}_{word} = {value}",
    "{name} {word} #{value}",
)
THINGS = (
    *("code", "number", "answer", "token", "sign", "label", "ticket", "address", "motto", "favourite", "colour"),
    *("locker", "account", "signal", "nickname", "serial", "title", "order", "badge", "gift", "emblem", "reference"),
)
PASSAGE = 32, 128  # tokens in a far copy
APART = 80  # tokens between opening facts, at most
PER_FACT = 3  # a stranger's sentence is planted for every so many facts


class Fact(NamedTuple):
    subject: str  # enough to ask for it by
    sentence: str
    value: str


def pick(choices: Sequence[T], rng: Generator) -> T:
    return choices[int(rng.integers(len(choices)))]


class Inventor:
    """Makes up facts from a tokenizer's own words, and plants them."""

    def __init__(self, tokenizer: Tokenizer, text: Tokens) -> None:
        self._tokenizer, self._text = tokenizer, text
        spellings = [tokenizer.bytes_of(token) for token in range(len(tokenizer))]
        self._is_stop = np.array([spelling.endswith((b".", b"\n")) for spelling in spellings])
        words = [word[1:] for word in spellings if word[:1] == b" " and word[1:].isalpha() and word.islower()]
        self._words = [word.decode() for word in words if len(word) > 3] or THINGS

    def fact(self, rng: Generator) -> Fact:
        number = "".join(map(str, rng.integers(10, size=rng.integers(3, 9))))
        word, other = pick(self._words, rng), pick(self._words, rng)
        value = pick([number, number, word, word, word, self._name(rng), f"{word}-{number[:3]}"], rng)
        form = pick(FORMS, rng)
        slots = {"name": self._name(rng), "thing": pick(THINGS, rng), "word": other}
        subject = " and ".join(text for slot, text in slots.items() if f"{{{slot}}}" in form)
        return Fact(subject, form.format(value=value, **slots), value)

    def plant(self, window: Tokens, facts: int, copies: bool, rng: Generator) -> Tokens:
        """A window as long as before, with each fact in it twice. With `copies`, one of its passages comes again."""
        length, inserts = len(window), []
        strings = [self._encode(pick([" ", " ", "\n"], rng), self.fact(rng).sentence) for _ in range(facts)]
        strings += [self._stranger(rng) for _ in range(facts // PER_FACT)]
        room = max(2, length - 2 * sum(map(len, strings)) - copies * PASSAGE[1])
        for string in strings:  # the first may be the window's opening, and the second is usually near its end
            first, second = int(rng.random() ** 1.5 * room), int((1 - rng.random() ** 2.5) * room)
            again = self._encode("\n", self._tokenizer.decode(string).strip()) if rng.random() < 0.3 else string
            inserts += [(self._sentence_start(window, first), string), (self._sentence_start(window, second), again)]
        if copies:
            start = self._sentence_start(window, int(rng.integers(room // 2)))
            passage = window[start : start + rng.integers(*PASSAGE)].tolist()
            inserts.append((self._sentence_start(window, int(rng.integers(room // 2, room))), passage))
        places = np.array([place for place, string in inserts for _ in string], np.int64)
        return np.insert(window, places, [token for _, string in inserts for token in string])[:length]

    def open_with_facts(self, window: Tokens, rng: Generator) -> tuple[Tokens, list[int]]:
        """A window with facts in its first eighth, and the position of each one's value: of its last token."""
        length, marks, place = len(window), list[int](), 0
        while place < length // 8:
            fact, start = self.fact(rng), max(place, self._sentence_start(window, place + APART))
            told = fact.sentence[: fact.sentence.rindex(fact.value) + len(fact.value)]
            marks.append(start + len(self._encode(" ", told)) - 1)
            string = self._encode(" ", fact.sentence)
            window, place = np.insert(window, start, string), start + len(string)
        return window[:length], marks

    def _name(self, rng: Generator) -> str:
        """The start of one word and the ends of others."""
        first, *rest = (pick(self._words, rng) for _ in range(rng.integers(2, 4)))
        return (first[: rng.integers(2, 5)] + "".join(word[-rng.integers(2, 4) :] for word in rest)).capitalize()

    def _stranger(self, rng: Generator) -> list[int]:
        """A few tokens from elsewhere in the text, some of them swapped for any other."""
        start, ordinary = rng.integers(len(self._text) - 12), self._tokenizer.ordinary
        return [pick(ordinary, rng) if rng.random() < 0.3 else int(token) for token in self._text[start : start + 12]]

    def _sentence_start(self, window: Tokens, place: int) -> int:
        stops = np.flatnonzero(self._is_stop[window[(start := max(0, place - 60)) : place]])
        return start + int(stops[-1]) + 1 if len(stops) else place * (start > 0)

    def _encode(self, space: str, text: str) -> list[int]:
        return continuing(self._tokenizer, space + text)
