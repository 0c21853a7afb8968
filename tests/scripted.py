"""Language models that write what a test needs, and that a test can hold up or break."""

import copy
import threading

import torch

from heedful.model.lm import LanguageModel
from tests.live import wait_until
from tests.tiny import tiny_lm

EOS = None  # in a script


class Scripted(LanguageModel):
    """Writes `pieces` (text, bytes or EOS), a token each, over and over, after any prompt."""

    def __init__(self, *pieces):
        like = tiny_lm(layers=1)
        super().__init__(like.config, copy.copy(like.tokenizer))
        self.script = [self.tokenizer.eos if piece is EOS else 3 + place for place, piece in enumerate(pieces)]
        spelt = {3 + place: p.encode() if isinstance(p, str) else p for place, p in enumerate(pieces)}
        self.tokenizer.bytes_of = lambda token: spelt.get(token) or like.tokenizer.bytes_of(token)
        self.final_norm, self.output = torch.nn.Identity(), torch.nn.Embedding.from_pretrained(50 * self._one_hot())

    def embed(self, input_ids, step):
        following = torch.full((self.config.vocab_size,), self.script[0])
        following[self.script[:-1]] = torch.tensor(self.script[1:], dtype=torch.int64)
        return self._one_hot()[following[input_ids]]

    def run_layers(self, x, *_):
        return x

    def _one_hot(self):
        return torch.eye(self.config.vocab_size)


class Gate:
    """Records the ids of each chunk and each decode step. While it is shut, a call waits inside the model."""

    def __init__(self, model):
        self.calls, self.fails_on, self._open = [], None, threading.Event()
        self.open, self.shut = self._open.set, self._open.clear
        self.open()
        embed = model.embed

        def gated(input_ids, step):
            self.calls.append(input_ids.flatten().tolist())
            assert self._open.wait(30)
            if self.fails_on in self.calls[-1]:
                raise torch.OutOfMemoryError("a secret")
            return embed(input_ids, step)

        model.embed = gated

    def wait_for_call(self):
        wait_until(lambda: self.calls)


def is_empty(engine):
    engine.audit()
    return not engine.busy and engine.stats.cache_usage == 0
