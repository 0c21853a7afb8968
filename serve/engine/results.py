"""What the engine gives back. Log probabilities are the model's own, before penalties, temperature and filters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["length", "eos_token", "stop_sequence"]
Outcome = Literal["stop", "length", "abort", "error"]
Top = list[tuple[int, float]]  # the likeliest ids at one position, with their log probabilities


@dataclass(frozen=True, slots=True)
class Attended:
    """The positions that a step attended to most, the heaviest first. Weights are means over layers and heads."""

    positions: list[int]
    weights: list[float]


@dataclass(slots=True)
class Token:
    id: int
    logprob: float
    top: Top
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
    prompt_top: list[Top]  # likewise, if `top_n_tokens` is given too
    cached_tokens: int  # of the prompt, that an earlier request had read

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Timing:
    """A request that has ended. Times are in seconds."""

    outcome: Outcome
    prompt_tokens: int
    new_tokens: int
    queued: float  # until it was first let in
    prefill: float  # from then to its first token
    decode: float  # from its first token to its last
    first_token: float | None  # from its arrival
    total: float
    gaps: Sequence[float]  # between its tokens


@dataclass(frozen=True)
class Stats:
    """An engine at one moment. The counts, from `tokens_read` on, run from its start."""

    running: int
    decoding: int  # of those running
    waiting: int
    pages: int
    free_pages: int
    reusable_pages: int  # held only by idle prefixes
    tokens_read: int  # in prefill
    tokens_written: int
    preemptions: int
    prompt_tokens: int  # of the requests that have begun, whether read or reused
    prefix_queries: int  # of those, the tokens that were looked up
    prefix_hits: int  # and found
    keys_evicted: int  # summed over layers

    @property
    def cache_usage(self) -> float:
        """The share of the pool that running requests hold."""
        return 1 - (self.free_pages + self.reusable_pages) / self.pages
