"""What the engine gives back. Log probabilities are the model's own, before penalties, temperature and filters."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True, slots=True)
class Attended:
    """The positions that a step attended to most, the heaviest first. Weights are means over layers and heads."""

    positions: list[int]
    weights: list[float]


@dataclass(slots=True)
class Token:
    id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest ids at this step, with their log probabilities
    attention: Attended | None = None
    text: str = ""  # what it adds to the output: nothing if it is special, or until a character is whole


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    seed: int | None  # None if decoding was greedy
    cache_kept: float  # the share of (layer, token) entries still cached at the end
    tokens: list[Token]  # of a streamed job, only the last
    prompt_ids: list[int]
    prompt_logprobs: list[float]  # of every prompt token but the first, if asked for

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Stats:
    """An engine at one moment. The counts of tokens and preemptions run from its start."""

    running: int
    decoding: int  # of those running
    waiting: int
    pages: int
    free_pages: int
    tokens_read: int  # in prefill
    tokens_written: int
    preemptions: int
