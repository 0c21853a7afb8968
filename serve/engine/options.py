"""What a request asks of the engine."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, field_validator

from heedful.model.config import Nullable

MAX_STOPS = 16
MAX_TOP_TOKENS = 20
MAX_BIASES = 1024

Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Bias = Annotated[float, Field(ge=-100, le=100)]


class Options(Nullable):
    """The defaults decode greedily."""

    max_new_tokens: int | None = Field(default=None, ge=0, lt=2**63, description="default: what fits, but at most 1024")
    min_tokens: int = Field(default=0, ge=0, description="write this many before any end token or stop string counts")
    do_sample: bool = Field(default=False, description="implied by a temperature other than 0 or 1, and by any filter")
    temperature: float = Field(default=1.0, ge=0, description="0 is greedy")
    top_k: int | None = Field(default=None, ge=1, description="sample among this many likeliest tokens")
    top_p: float = Field(
        default=1.0, gt=0, le=1, description="sample among the likeliest tokens that make up this share"
    )
    typical_p: float = Field(
        default=1.0, gt=0, le=1, description="sample among the most typical tokens that make up this share"
    )
    min_p: float = Field(default=0.0, ge=0, le=1, description="sample among tokens this likely, relative to the top")
    repetition_penalty: float = Field(
        default=1.0, gt=0, description="above 1, holds back tokens of the prompt and the output"
    )
    frequency_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="taken off a logit each time its token is written"
    )
    presence_penalty: float = Field(default=0.0, ge=-2, le=2, description="taken off once a token has been written")
    logit_bias: dict[NonNegativeInt, Bias] = Field(
        default={}, max_length=MAX_BIASES, description="added to the logits of these token ids"
    )
    seed: int | None = Field(default=None, ge=0, lt=2**64, description="makes sampling repeatable")
    stop: list[Stop] = Field(
        default=[], max_length=MAX_STOPS, description="end the text after the first of these strings"
    )
    keep_stop: bool = Field(default=True, description="whether that string stays in the text")
    ignore_eos: bool = Field(default=False, description="write on past the end token")
    truncate: int | None = Field(
        default=None, ge=1, description="keep this many prompt tokens: the first, then the last ones"
    )
    top_n_tokens: int = Field(
        default=0, ge=0, le=MAX_TOP_TOKENS, description="report this many likeliest tokens at each step"
    )
    attention: int = Field(
        default=0, ge=0, le=64, description="report this many most attended positions for each new token"
    )
    decoder_input_details: bool = Field(default=False, description="report the log probability of each prompt token")

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def samples(self) -> bool:
        """TGI's rule: any option that only sampling could honour turns it on."""
        filtered = self.top_k is not None or self.top_p < 1 or self.typical_p < 1 or self.min_p > 0
        return self.temperature > 0 and (self.do_sample or self.temperature != 1 or filtered)
