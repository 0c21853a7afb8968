"""The bodies of OpenAI's answers. A whole answer and a stream's chunks are written by the same code."""

import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import accumulate

import numpy as np

from heedful.model.text.tokenizer import Tokenizer
from heedful.serve.engine.detokenizer import Detokenizer, spell
from heedful.serve.engine.job import Job
from heedful.serve.engine.results import Generation, Token
from heedful.serve.routes.answers import Json
from heedful.serve.routes.openai_requests import ChatRequest, CompletionRequest, Sampling


class Writer:
    """Writes the answer to one request. `jobs` has one for each choice: each prompt's n in a row."""

    prefix: str  # of the id
    kinds: tuple[str, str]  # the `object` of a whole answer, and of a chunk

    def __init__(self, body: Sampling, model: str, tokenizer: Tokenizer, jobs: Sequence[Job]) -> None:
        self.jobs, self.streamed, self.wants_usage = jobs, body.stream, body.stream_options.include_usage
        self._n, self._attention, self._tokenizer = body.n, body.attention, tokenizer
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.kinds[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._results: dict[int, Generation] = {}

    def whole(self, results: Sequence[Generation]) -> Json:
        choices = [self._choice(index, result) for index, result in enumerate(results)]
        return self.usage() | {"choices": choices}

    def openings(self) -> list[Json]:
        """The chunks that come before any token."""
        return []

    def chunk(self, index: int, news: Token | Generation) -> Json:
        return self._head | {"choices": [self._choice(index, news)]}

    def usage(self) -> Json:
        """Once every choice has ended. A prompt counts once, however many choices it has."""
        firsts = [self._results[index] for index in range(0, len(self.jobs), self._n)]
        read = sum(len(result.prompt_ids) for result in firsts)
        written = sum(len(result.token_ids) for result in self._results.values())
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        reused = {"cached_tokens": sum(result.cached_tokens for result in firsts)}
        return self._head | {"choices": [], "usage": usage | {"prompt_tokens_details": reused}}

    def _choice(self, index: int, news: Token | Generation) -> Json:
        if isinstance(news, Token):
            tokens, reason = [news], None
        else:
            tokens, reason = news.tokens, "length" if news.finish_reason == "length" else "stop"
            self._results[index] = news
        return self._piece(index, tokens, reason)

    def _piece(self, index: int, tokens: list[Token], reason: str | None) -> Json:
        choice = {"index": index, **self._content(index, tokens, index not in self._begun), "finish_reason": reason}
        self._begun.add(index)
        if self._attention:
            choice["attention"] = [asdict(token.attention) for token in tokens if token.attention]
        return choice

    def _content(self, index: int, tokens: list[Token], first: bool) -> Json:
        """What `tokens` add to a choice."""
        raise NotImplementedError


class CompletionWriter(Writer):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: CompletionRequest, model: str, tokenizer: Tokenizer, jobs: Sequence[Job]) -> None:
        """Spelling long prompts takes a while, so keep this off the event loop."""
        super().__init__(body, model, tokenizer, jobs)
        self._scored = body.logprobs is not None
        prompts = zip(body.prompt, jobs[:: body.n], strict=True) if body.echo else ()
        self._echoes = [_spelt(prompt, job.prompt, tokenizer) for prompt, job in prompts]
        self._spellers = [Detokenizer() for _ in jobs]  # a token's own text may be held back for a stop string
        self._lengths = [0] * len(jobs)

    def _content(self, index: int, tokens: list[Token], first: bool) -> Json:
        echo, offsets = self._echoes[index // self._n] if first and self._echoes else ("", [])
        text = echo + "".join(token.text for token in tokens)
        if not self._scored:
            return {"text": text, "logprobs": None}
        ids = [token.id for token in tokens]
        *starts, self._lengths[index] = accumulate(
            (len(self._spellers[index].add(self._tokenizer.bytes_of(token))) for token in ids),
            initial=self._lengths[index] + len(echo),
        )
        scored, unscored = tokens, []
        if offsets:
            job = self.jobs[index - index % self._n]
            tops = job.prompt_top or [[]] * len(job.prompt_logprobs)
            scored = [*map(Token, job.prompt[1:], job.prompt_logprobs, tops), *tokens]
            ids, unscored = job.prompt + ids, [None]
        logprobs = {
            "tokens": [self._tokenizer.label(token) for token in ids],
            "token_logprobs": unscored + [token.logprob for token in scored],
            "top_logprobs": unscored + [self._by_label([*token.top, (token.id, token.logprob)]) for token in scored],
            "text_offset": offsets + starts,
        }
        return {"text": text, "logprobs": logprobs}

    def _by_label(self, likeliest_first: Iterable[tuple[int, float]]) -> dict[str, float]:
        found: dict[str, float] = {}
        for token, logprob in likeliest_first:
            found.setdefault(self._tokenizer.label(token), logprob)  # two tokens may look alike
        return found


class ChatWriter(Writer):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatRequest, model: str, tokenizer: Tokenizer, jobs: Sequence[Job]) -> None:
        super().__init__(body, model, tokenizer, jobs)
        self._scored = body.logprobs

    def openings(self) -> list[Json]:
        """openai's stream helper needs the choices to begin in order, and doubles a later one's first logprobs.

        A single choice gets none, since benchmarks take the first chunk for the first token.
        """
        several = range(len(self.jobs)) if len(self.jobs) > 1 else ()
        return [self._head | {"choices": [self._piece(index, [], None)]} for index in several]

    def _content(self, index: int, tokens: list[Token], first: bool) -> Json:
        role = {"role": "assistant"} if first else {}  # clients join up every string of the deltas
        message = role | {"content": "".join(token.text for token in tokens)}
        logprobs = {"content": [*map(self._scores, tokens)]} if self._scored else None
        return {"delta" if self.streamed else "message": message, "logprobs": logprobs}

    def _scores(self, token: Token) -> Json:
        return self._score(token.id, token.logprob) | {"top_logprobs": [self._score(*other) for other in token.top]}

    def _score(self, token: int, logprob: float) -> Json:
        spelling = [*self._tokenizer.bytes_of(token)]
        return {"token": self._tokenizer.label(token), "logprob": logprob, "bytes": spelling}


def _spelt(prompt: str | list[int], ids: list[int], tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """A prompt's text, and the character at which each of its tokens starts."""
    if not isinstance(prompt, str):
        texts = spell([*map(tokenizer.bytes_of, ids)])
        return "".join(texts), [*accumulate(map(len, texts[:-1]), initial=0)]
    starts = [start for _, start, _ in tokenizer.spans(prompt)]
    begins_character = np.frombuffer(prompt.encode() + b" ", np.uint8) >> 6 != 0b10
    return prompt, [0] * (len(ids) - len(starts)) + (begins_character.cumsum()[starts] - 1).tolist()  # 0 for BOS
