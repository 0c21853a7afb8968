"""The bodies of Text Generation Inference's requests and answers."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from heedful.model.text.tokenizer import Tokenizer
from heedful.serve.engine.detokenizer import spell
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import Generation, Token
from heedful.serve.routes.answers import Json
from heedful.serve.routes.fields import Body, only


class Parameters(Options):
    model_config = ConfigDict(extra="ignore")

    max_new_tokens: int | None = Field(default=None, ge=1, lt=2**63, description="default: what fits, but at most 1024")
    details: bool = Field(default=False, description="report each token, and why the text ended")
    return_full_text: bool | None = Field(default=None, description="put the prompt first; by default only on POST /")
    best_of: Annotated[int, only(1)] = Field(default=1, description="only 1")
    watermark: Annotated[bool, only(False)] = Field(default=False, description="only false")
    grammar: Annotated[Any, only()] = Field(default=None, description="only null")
    adapter_id: Annotated[Any, only()] = Field(default=None, description="only null")


class GenerateRequest(Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False
    model: str | None = Field(default=None, description="default: the first language model")


class Writer:
    """Writes the answer to one request, whole or as events."""

    def __init__(self, body: GenerateRequest, tokenizer: Tokenizer, *, full_text: bool) -> None:
        self._asked, self._tokenizer = body.parameters, tokenizer
        if self._asked.return_full_text is not None:
            full_text = self._asked.return_full_text
        self._prefix = body.inputs if full_text else ""
        self._index = 0

    def whole(self, result: Generation) -> Json:
        answer: Json = {"generated_text": self._prefix + result.text}
        if self._asked.details or self._asked.decoder_input_details or self._asked.attention:
            tokens = [self._token(token) for token in result.tokens]
            answer["details"] = _ending(result) | {"prefill": self._prefill(result), "tokens": tokens}
            if self._asked.top_n_tokens:
                answer["details"]["top_tokens"] = [self._top(token) for token in result.tokens]
        return answer

    def event(self, news: Token | Generation) -> Json:
        if isinstance(news, Generation):
            details = _ending(news) if self._asked.details else None
            return self.event(news.tokens[-1]) | {"generated_text": self._prefix + news.text, "details": details}
        self._index += 1
        top = {"top_tokens": self._top(news)} if news.top else {}
        return {"index": self._index, "token": self._token(news), **top, "generated_text": None, "details": None}

    def _token(self, token: Token) -> Json:
        fields = self._fields(token.id, token.text, token.logprob)
        if token.attention:
            fields["attention"] = {"positions": token.attention.positions, "weights": token.attention.weights}
        return fields

    def _top(self, token: Token) -> list[Json]:
        return [self._fields(other, self._tokenizer.label(other), logprob) for other, logprob in token.top]

    def _fields(self, token: int, text: str, logprob: float) -> Json:
        return {"id": token, "text": text, "logprob": logprob, "special": not self._tokenizer.bytes_of(token)}

    def _prefill(self, result: Generation) -> list[Json]:
        if not self._asked.decoder_input_details:
            return []
        texts = spell([*map(self._tokenizer.bytes_of, result.prompt_ids)])
        return [
            {"id": token, "text": text, "logprob": logprob}
            for token, text, logprob in zip(result.prompt_ids, texts, [None, *result.prompt_logprobs], strict=True)
        ]


def _ending(result: Generation) -> Json:
    return {
        "finish_reason": result.finish_reason,
        "generated_tokens": len(result.token_ids),
        "input_length": len(result.prompt_ids),
        "seed": result.seed,
        "cache_kept": result.cache_kept,
    }
