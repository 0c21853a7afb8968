"""The needle evaluation's prompts: haystacks, with facts planted between their sentences and a question after them."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heedful.model.errors import InputError
from heedful.model.lm import LanguageModel
from heedful.training.evals.facts import CHOICES, FILLER, NAMES, Wording
from heedful.training.evals.texts import Texts, continuing

DEPTHS = 7  # evenly spaced, from the very first sentence to the last
DECOYS = (1, 2, 4)  # a haystack's distractors have the names and keywords this far on from its own
SHIFTS = [shift for shift in range(CHOICES) if shift not in DECOYS]  # and its needle has one of the other keywords
SENTENCE = 100  # tokens that a fact may move back in order to follow a full stop


@dataclass(frozen=True)
class Trials:
    """One depth of one length: a trial in each haystack. Every keyword is the right one equally often."""

    prompts: Tensor  # [haystacks, tokens]
    keywords: Tensor  # [haystacks]
    decoys: Tensor  # [haystacks, distractors]: their keywords


class Planter:
    """Makes prompts for one model. A longer haystack begins with the shorter, so prompts have much in common."""

    def __init__(self, model: LanguageModel, wording: Wording) -> None:
        self.tokenizer, self.wording = model.tokenizer, wording
        self.opening = [] if model.bos is None else [model.bos]
        self.answers = [self._continuing(f" {keyword}") for keyword in wording.keywords]
        endings = map(self.tokenizer.bytes_of, range(len(self.tokenizer)))
        self._is_stop = torch.tensor([ending.endswith((b".", b"!", b"?")) for ending in endings])

    def filler(self, count: int, length: int) -> list[Tensor]:
        """Haystacks that each repeat the filler's sentences in an order of their own."""
        orders = itertools.cycle(list(itertools.permutations(FILLER))[::7])
        rounds = [self._continuing(" " + " ".join(order)) for order in itertools.islice(orders, count)]
        return [torch.tensor(tokens).repeat(length // len(tokens) + 1)[:length] for tokens in rounds]

    def natural(self, texts: Texts, count: int, length: int) -> list[Tensor]:
        """Haystacks from evenly spaced places in the texts, without the sentences that hold a keyword."""
        text = "\n".join(texts.documents) + "\n"
        starts = [row * len(text) // count for row in range(count)]
        starts = [start + max(0, text[start : start + 2000].find(". ") + 1) for start in starts]
        characters = 5 * length
        while True:
            characters = min(characters, len(text))
            runs = [
                text[start : start + characters] + text[: max(0, start + characters - len(text))] for start in starts
            ]
            haystacks = texts.encode(self.tokenizer, [self._without_keywords(run) for run in runs])
            if (shortest := min(map(len, haystacks))) >= length:
                return [haystack[:length] for haystack in haystacks]
            if characters == len(text):
                raise InputError(f"the text has {shortest} tokens, too few for a haystack of {length}: bring more")
            characters *= 2

    def shortest(self, distractors: bool) -> int:
        """The least length that holds the facts, the question, the answer and a token between any two depths."""
        facts = (self._continuing(f" {self.wording.fact(name, k)}") for name in NAMES for k in range(CHOICES))
        return (2 + distractors * len(DECOYS)) * (max(map(len, facts)) + 1) + DEPTHS

    def trials(self, haystacks: Sequence[Tensor], length: int, depth: int, distractors: bool) -> Trials:
        """Prompts that come to `length` tokens with the longest answer. `depth` counts from 0 to DEPTHS - 1."""
        count, decoys = len(haystacks), DECOYS if distractors else ()
        # Where facts take little room, places go by the whole length, so that different lengths have some in common.
        reserved = self.shortest(distractors) - DEPTHS
        span = length if 10 * reserved < length else length - reserved
        place = depth * span // (DEPTHS - 1)
        shift = SHIFTS[depth % len(SHIFTS)] if distractors else _shift(depth, span)
        spread = np.random.default_rng(length).permutation(count * len(decoys)).reshape(count, len(decoys)) + 0.5
        own = torch.arange(count) + torch.arange(count) // CHOICES
        keywords = (own[:, None] + torch.tensor([shift, *decoys])) % CHOICES

        prompts = []
        for row, haystack in enumerate(haystacks):
            names = [NAMES[(row + step) % len(NAMES)] for step in (0, *decoys)]
            places = [place, *(1 + int(rank * span / spread.size) for rank in spread[row])]
            facts = map(self.wording.fact, names, keywords[row].tolist())
            prompts.append(self._prompt(haystack, length, list(zip(places, facts, strict=True)), names[0]))
        return Trials(torch.stack(prompts), keywords[:, 0], keywords[:, 1:])

    def _prompt(self, haystack: Tensor, length: int, facts: list[tuple[int, str]], name: str) -> Tensor:
        planted = [
            (place, self._continuing(f" {fact}") if place else self.tokenizer.encode(fact))
            for place, fact in sorted(facts)
        ]
        question = self._continuing(f"\n{self.wording.question(name)}")
        fixed = [self.opening, *(tokens for _, tokens in planted), question, max(self.answers, key=len)]
        room = length - sum(map(len, fixed))
        parts, done = [torch.tensor(self.opening, dtype=torch.int64)], 0
        for place, tokens in planted:
            place = max(done, self._sentence_start(haystack, min(place, room)))
            parts += [haystack[done:place], torch.tensor(tokens)]
            done = place
        return torch.cat([*parts, haystack[done:room], torch.tensor(question)])

    def _sentence_start(self, haystack: Tensor, place: int) -> int:
        start = max(0, place - min(SENTENCE, place // 8))  # near the beginning, a long way back is another depth
        stops = self._is_stop[haystack[start:place]].nonzero()
        return start + int(stops[-1]) + 1 if len(stops) else place

    def _continuing(self, text: str) -> list[int]:
        return continuing(self.tokenizer, text)

    def _without_keywords(self, text: str) -> str:
        mention = re.compile("|".join(self.wording.keywords))
        return "".join(part for part in re.split(r"(?<=[.!?\n])", text) if not mention.search(part.lower()))


def _shift(depth: int, span: int) -> int:
    """Another for each depth, since DEPTHS is prime. Half the depth at twice the span gets the same one, and so the
    shorter prompt is the beginning of the longer.
    """
    while span % DEPTHS == 0:
        span //= DEPTHS
    return depth * span % DEPTHS
