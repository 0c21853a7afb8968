"""Language models that write what a test needs, and that a test can hold up or break."""

import copy
import threading

import torch

from heedful.model.lm import LanguageModel
from tests.live import wait_until
from tests.tiny import tiny_lm

EOS = None  # in a script


class Scripted(LanguageModel):
    """Writes `pieces` (text, bytes or EOS), a token each, over and over, after any prompt of one chunk."""

    def __init__(self, *pieces):
        like = tiny_lm(layers=1)
        super().__init__(like.config, copy.copy(like.tokenizer))
        self.script = [self.tokenizer.eos if piece is EOS else 3 + place for place, piece in enumerate(pieces)]
        spelt = {3 + place: p.encode() if isinstance(p, str) else p for place, p in enumerate(pieces)}
        self.tokenizer.bytes_of = lambda token: spelt.get(token) or like.tokenizer.bytes_of(token)

    def features(self, input_ids, cache, **_):
        cache.calls = getattr(cache, "calls", -1) + 1
        cache.length += input_ids.shape[1]
        return torch.tensor([[self.script[cache.calls % len(self.script)]]])

    def logits(self, features):
        return torch.nn.functional.one_hot(features, self.config.vocab_size) * 50.0


class Gate:
    """Records the ids of each call of a model. While it is shut, a call waits inside the model."""

    def __init__(self, model):
        self.calls, self.fails_on, self._open = [], None, threading.Event()
        self.open, self.shut = self._open.set, self._open.clear
        self.open()
        features = model.features

        def gated(input_ids, *args, **options):
            self.calls.append(input_ids[0].tolist())
            assert self._open.wait(30)
            if self.fails_on in self.calls[-1]:
                raise torch.OutOfMemoryError("a secret")
            return features(input_ids, *args, **options)

        model.features = gated

    def wait_for_call(self):
        wait_until(lambda: self.calls)
