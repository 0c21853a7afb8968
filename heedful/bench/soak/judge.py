"""Is an answer under load the one that the request got alone, apart from rounding?

A batch changes the order of sums. In bfloat16 that moves a logit by a step of up to 1/8, so a near tie can go the other
way, and from there on the two texts have nothing in common. So a text that differs is scored alone, token by token,
given the tokens before it. Each must be one that its request could have chosen, within a tolerance. Text that came from
another request's cache, or from none, fails that within a few tokens.
"""

import json
import math
from typing import Any

import httpx
import numpy as np

import heedful
from heedful.bench.soak.cases import LANGUAGE_MODELS, Case
from heedful.bench.soak.clients import Answer

# By the language models' dtype: nats by which a token may fall short, and the error allowed in a map's weight.
TOLERANCES = {"float32": (0.01, 0.005), "float16": (0.1, 0.02), "bfloat16": (0.5, 0.1)}


class Judge:
    def __init__(self, client: httpx.Client) -> None:
        self.dtype: str = client.get("/info").json()["dtype"]
        self.nats, self._error = TOLERANCES[self.dtype]
        self.worst = 0.0  # the largest shortfall that was let pass
        self._client = client
        self._models = {name: heedful.load(name) for name in LANGUAGE_MODELS}  # for their tokenizers
        self._ids = {  # bytes come first in a vocabulary, so a piece with the same spelling wins
            name: {model.tokenizer.bytes_of(token): token for token in range(len(model.tokenizer))}
            for name, model in self._models.items()
        }

    def accepts(self, case: Case, answer: Answer, alone: Answer) -> bool:
        """Call it only while the server is idle."""
        if answer == alone:
            return True
        if isinstance(answer, tuple):
            shortfall = self._shortfall(case, answer)
            if shortfall <= self.nats:
                self.worst = max(self.worst, shortfall)
            return shortfall <= self.nats
        assert isinstance(alone, bytes)
        try:
            got, expected = json.loads(answer), json.loads(alone)
            names = ["weights", "query_tokens", "key_tokens"] if case.alone else got.keys() | expected.keys()
            return all(self._close(name, got[name], expected[name]) for name in names)
        except (ValueError, KeyError, AttributeError, TypeError):
            return False

    def _close(self, name: str, got: Any, expected: Any) -> bool:
        if name not in ("weights", "probabilities"):
            return bool(got == expected)
        return np.shape(got) == np.shape(expected) and np.allclose(got, expected, rtol=0, atol=self._error)

    def _shortfall(self, case: Case, pieces: tuple[str, ...]) -> float:
        """The most by which a token's log probability, scored alone, lies below the `top_k` likeliest."""
        name = case.body["model"]
        ids, new = self._ids[name], []
        for piece in filter(None, map(str.encode, pieces)):  # a character of several tokens comes with the last
            new += [ids[piece]] if piece in ids else [ids[bytes([byte])] for byte in piece]
        prompt = self._models[name].encode(case.body[case.prompt])
        body = {"model": name, "prompt": prompt + new, "echo": True, "max_tokens": 0, "logprobs": case.top_k}
        scores = self._client.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["logprobs"]
        places = zip(scores["token_logprobs"][len(prompt) :], scores["top_logprobs"][len(prompt) :], strict=True)
        return max((sorted(top.values())[-case.top_k :][0] - chosen for chosen, top in places), default=math.inf)
