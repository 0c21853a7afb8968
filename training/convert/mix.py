"""The windows that a conversion trains on."""

import numpy as np
from numpy.random import Generator

from heedful.model.lm import LanguageModel
from heedful.training.convert.conversations import Thread, recalling, weave
from heedful.training.convert.planting import Inventor
from heedful.training.convert.preset import ConvertPreset
from heedful.training.lm import batches
from heedful.training.lm.tokens import Tokens


class Mix:
    def __init__(
        self, model: LanguageModel, preset: ConvertPreset, text: Tokens, code: Tokens, threads: list[Thread]
    ) -> None:
        self._model, self._preset, self._threads = model, preset, threads
        self._tokens, self.inventor = {"text": text, "code": code}, Inventor(model.tokenizer, text)
        present = {"text": True, "code": len(code) >= preset.context, "chat": bool(threads)}
        shares = {kind: share for kind, share in preset.mix if share and present[kind]}
        self.shares = {kind: share / sum(shares.values()) for kind, share in shares.items()}

    def draw(self, count: int, rng: Generator) -> tuple[Tokens, list[str]]:
        """Ids [count, context], with any BOS, and the kind of each window."""
        kinds = rng.choice(list(self.shares), count, p=list(self.shares.values())).tolist()
        return np.stack([self._window(kind, rng) for kind in kinds]), kinds

    def _window(self, kind: str, rng: Generator) -> Tokens:
        model, preset = self._model, self._preset
        facts = rng.poisson(preset.context / preset.facts_every)
        if kind == "chat":
            recalls = [recalling(self.inventor.fact(rng), rng) for _ in range(facts // 2)]
            return np.array(weave(model, self._threads, preset.context, rng, recalls)[0], np.int64)
        (window,) = batches.draw(self._tokens[kind], 1, preset.context, rng)
        window = self.inventor.plant(window, facts if kind == "text" else facts // 3, rng.random() < preset.copies, rng)
        return opened(model, window)


def opened(model: LanguageModel, windows: Tokens) -> Tokens:
    """Windows [..., length] that start with the model's BOS if it has one, and are as long as before."""
    return windows if model.bos is None else np.insert(windows[..., :-1], 0, model.bos, axis=-1)
