"""Translators whose output a test dictates."""

import re

import torch

from heedful.model.translation.base import Alignment, Translator

FRENCH = {"a": "une", "red": "rouge", "car": "voiture", "water": "eau", "the": "l'", "i": "je", "see": "vois"}


def bracket(sentence):
    """Shows where each sentence starts and ends, and leaves its last sign last."""
    return re.sub(r"^(.*?)([.!?]*)$", r"⟨\1⟩\2", sentence)


class Scripted(Translator):
    """`write` gives a sentence's translation, or a list of them. A word attends to itself or to its entry in FRENCH."""

    def __init__(self, write=bracket, pairs=(("en", "fr"),), unknown=""):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))  # gives it a device
        self.write, self._pairs, self.unknown = write, list(pairs), unknown
        self.batches, self.beam_sizes, self.aligned = [], [], []

    @property
    def pairs(self):
        return self._pairs

    @property
    def read(self):
        return [sentence for batch in self.batches for sentence in batch]

    def knows(self, character):
        return character not in self.unknown

    def translate_sentences(self, sentences, pair, beam_size, count=1):
        self.batches.append(list(sentences))
        self.beam_sizes.append(beam_size)
        written = map(self.write, sentences)
        return [[texts] if isinstance(texts, str) else texts[:count] for texts in written]

    def align(self, source, target, pair):
        self.aligned.append(source)
        read, written = ([*re.findall(r" ?(?:\w+'?|\S)", text), "</s>"] for text in (source, target))
        keys = [{word := token.strip().lower(), FRENCH.get(word)} for token in read]
        scores = torch.tensor([[8.0 * (token.strip().lower() in key) for key in keys] for token in written])
        return Alignment(read, written, scores.softmax(-1).expand(2, 3, -1, -1))
