"""The three things that the scheduler can ask of the runner."""

from dataclasses import dataclass

from heedful.serve.engine.job import Job


@dataclass(frozen=True)
class Prefill:
    """Some layers of one chunk of a prompt. Cutting by layer keeps chunks large and other streams' pauses short.

    The last token that a job knows is never part of a chunk. It goes through `Decode`, which samples the next.
    """

    jobs: tuple[Job]
    row: int
    start: int
    stop: int
    layers: range
    last: bool  # whether decoding follows


@dataclass(frozen=True)
class Decode:
    """One token for each job."""

    jobs: list[Job]
    rows: list[int]
    positions: list[int]


@dataclass(frozen=True)
class Evict:
    jobs: list[Job]
    rows: list[int]
    lengths: list[int]


Turn = Prefill | Decode | Evict
