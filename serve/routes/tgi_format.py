"""The bodies of Text Generation Inference's requests and answers."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from heedful.model.tokenizer import Tokenizer
from heedful.serve.engine.detokenizer import Detokenizer
from heedful.serve.engine.options import Options
from heedful.serve.engine.results import Generation, Token

Json = dict[str, Any]


class Parameters(Options):
    model_config = ConfigDict(extra="ignore")

    details: bool = Field(default=False, description="report each token, and why the text ended")
    return_full_text: bool | None = Field(default=None, description="put the prompt first; by default only on POST /")
    best_of: int = Field(default=1, description="only 1")
    watermark: bool = Field(default=False, description="only false")
    grammar: Any = Field(default=None, description="only null")
    adapter_id: str | None = Field(default=None, description="only null")

    @field_validator("best_of", "watermark", "grammar", "adapter_id")
    @classmethod
    def _neutral(cls, value: Any, field: ValidationInfo) -> Any:
        if value != cls.model_fields[str(field.field_name)].default:
            raise ValueError("not supported by this server; leave it out")
        return value


class GenerateRequest(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"inputs": "It was late, and", "parameters": {"max_new_tokens": 32}}]}
    )

    inputs: str
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool | None = None
    model: str | None = Field(default=None, description="default: the first language model")

    @field_validator("parameters", mode="before")
    @classmethod
    def _absent(cls, parameters: Any) -> Any:
        return cls.model_fields["parameters"].default if parameters is None else parameters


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

    def next_event(self, token: Token) -> Json:
        self._index += 1
        top = {"top_tokens": self._top(token)} if token.top else {}
        return {"index": self._index, "token": self._token(token), **top, "generated_text": None, "details": None}

    def last_event(self, result: Generation) -> Json:
        details = _ending(result) if self._asked.details else None
        return self.next_event(result.tokens[-1]) | {"generated_text": self._prefix + result.text, "details": details}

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
        texts = Detokenizer()
        return [
            {"id": token, "text": texts.add(self._tokenizer.bytes_of(token)), "logprob": logprob}
            for token, logprob in zip(result.prompt_ids, [None, *result.prompt_logprobs], strict=True)
        ]


def spans(text: str, ids: list[int], tokenizer: Tokenizer) -> list[Json]:
    """The tokens that spell the end of `text`, with their offsets in UTF-8 bytes."""
    pieces, texts, found = [tokenizer.bytes_of(token) for token in ids], Detokenizer(), []
    start = len(text.encode(errors="surrogatepass")) - sum(map(len, pieces))
    for token, piece in zip(ids, pieces, strict=True):
        found.append({"id": token, "text": texts.add(piece), "start": start, "stop": start + len(piece)})
        start += len(piece)
    return found


def _ending(result: Generation) -> Json:
    return {
        "finish_reason": result.finish_reason,
        "generated_tokens": len(result.token_ids),
        "input_length": len(result.prompt_ids),
        "seed": result.seed,
        "cache_kept": result.cache_kept,
    }
