"""The bodies of OpenAI's requests, and the engine's options that they stand for."""

import copy
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from heedful.serve.engine.options import MAX_TOP_TOKENS, Options, Stop
from heedful.serve.routes.fields import Body, check_neutral, only

MAX_CHOICES = 256  # in an answer: prompts times n
MAX_MESSAGES = 4096
UNBUILT: dict[str, list[Any]] = {  # vLLM's extras that would change the text, each with the values that wouldn't
    "stop_token_ids": [[]],
    "bad_words": [[]],
    "allowed_token_ids": [],
    "include_stop_str_in_output": [False],
    "use_beam_search": [False],
    "truncate_prompt_tokens": [],
    "continue_final_message": [False],
    "add_generation_prompt": [True],
    "chat_template": [],
    "structured_outputs": [],
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
}

Count = Annotated[int, Field(ge=0, lt=2**63)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS)]


def _as_engine(name: str) -> Any:
    """A field with the default, the limits and the description of the engine's option."""
    return copy.deepcopy(Options.model_fields[name])


class StreamOptions(Body):
    include_usage: bool = Field(default=False, description="end the stream with a chunk that holds the usage")


class Sampling(Body):
    """What completions and chats have in common."""

    model: str | None = Field(default=None, description="default: the first language model")
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, description="choices for each prompt")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = _as_engine("temperature")
    top_p: float = Field(default=1.0, ge=0, le=1, description="sample among the likeliest tokens with this share")
    top_k: int = Field(default=0, ge=-1, description="sample among this many likeliest tokens; 0 and -1 are off")
    min_p: float = _as_engine("min_p")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="makes sampling repeatable")
    stop: list[Stop] = _as_engine("stop")
    presence_penalty: float = _as_engine("presence_penalty")
    frequency_penalty: float = _as_engine("frequency_penalty")
    repetition_penalty: float = _as_engine("repetition_penalty")
    logit_bias: dict[str, float] = Field(
        default={}, description="from -100 to 100, added to the logit of each token id"
    )
    min_tokens: int = _as_engine("min_tokens")
    ignore_eos: bool = _as_engine("ignore_eos")
    attention: int = _as_engine("attention")
    response_format: Annotated[Any, only({"type": "text"})] = Field(default=None, description="only text")

    @model_validator(mode="before")
    @classmethod
    def _built(cls, fields: Any) -> Any:
        for name in UNBUILT.keys() & fields if type(fields) is dict else ():
            check_neutral(fields[name], [None, *UNBUILT[name]], f"{name}: ")
        return fields

    @field_validator("stop", mode="before", json_schema_input_type=Stop | list[Stop])
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def options(self, **own: Any) -> Options:
        renamed = {
            "top_p": self.top_p or None,
            "top_k": 1 if self.top_p == 0 else self.top_k if self.top_k > 0 else None,
            "seed": self.seed and self.seed % 2**64,
        }
        alike = {name: getattr(self, name) for name in Sampling.model_fields.keys() & Options.model_fields.keys()}
        return Options.parse(alike | renamed | {"do_sample": True, "keep_stop": False} | own)


class CompletionRequest(Sampling):
    prompt: list[str | list[int]] = Field(description="a text, token ids, or a list of either")
    max_tokens: Count | None = Field(default=None, description="default: 16; with 0 and echo, the prompt is scored")
    echo: bool = Field(default=False, description="put the prompt first, in the text and in logprobs")
    logprobs: Top | None = Field(default=None, description="report log probabilities, and so many alternatives")
    best_of: int | None = Field(default=None, description="only n")
    suffix: Annotated[str, only("")] = Field(default="", description="only null")

    @field_validator("prompt", mode="plain", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        """The engine checks the ids, off the event loop."""
        prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"it has {len(prompts):,} prompts, and the limit is {MAX_CHOICES}")
        if {*map(type, prompts)} not in ({str}, {list}):
            raise ValueError("expected a text, token ids, a list of texts, or a list of lists of token ids")
        return prompts

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"n: {self.n} for each of {len(self.prompt)} prompts is over {MAX_CHOICES} choices")
        check_neutral(self.best_of, (None, self.n), "best_of: ")
        return self


class Part(Body):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]
    tool_calls: Annotated[Any, only([])] = None

    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class TemplateVariables(Body):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = Field(default=None, description="for templates that read it, as Qwen3's does")


class ChatRequest(Sampling):
    messages: Messages
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = Field(default=None, description="default: what fits")
    max_tokens: Annotated[Count, Field(ge=1)] | None = Field(default=None, description="its older name")
    logprobs: bool = Field(default=False, description="report each token's log probability")
    top_logprobs: Top = Field(default=0, description="with logprobs, report this many likeliest tokens at each step")
    chat_template_kwargs: TemplateVariables = TemplateVariables()
    tools: Annotated[Any, only([])] = Field(default=None, description="only empty")
    functions: Annotated[Any, only([])] = Field(default=None, description="only empty")
    tool_choice: Annotated[Any, only("none", "auto")] = Field(default=None, description="only none or auto")
    modalities: Annotated[Any, only(["text"])] = Field(default=None, description="only text")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs: it needs logprobs to be true")
        return self
