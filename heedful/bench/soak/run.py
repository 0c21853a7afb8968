"""The soak from start to end, and its figures beside their targets."""

import math
import multiprocessing
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import httpx

from heedful.bench.soak.cases import Case
from heedful.bench.soak.clients import Answer, Outcome, ask, run_clients
from heedful.bench.soak.judge import Judge
from heedful.bench.soak.watch import Readings, settled, watch
from heedful.model.errors import InputError

EXAMPLES = 3  # of each kind of fault


class Figure(NamedTuple):
    name: str
    value: float
    most: float = math.inf
    least: float = -math.inf
    notes: Sequence[str] = ()

    @property
    def met(self) -> bool:
        return self.least <= self.value <= self.most

    def __str__(self) -> str:
        line = f"{self.name:44}{round(self.value, 3):>12,}"
        for words, bound in ("at most", self.most), ("at least", self.least):
            if math.isfinite(bound):
                line += f"  {f'{words} {bound:g}':14}{'ok' if self.met else 'MISSED'}"
        return "\n    ".join([line, *self.notes])


def soak(client: httpx.Client, cases: Sequence[Case], clients: int, seconds: float) -> list[Figure]:
    """Take each answer alone, run the clients against the idle server on loopback, and judge what they got."""
    port, judge = client.base_url.port or 80, Judge(client)
    alone = [_answer_alone(port, case) for case in cases]
    processes = min(clients, 8, max(1, (os.cpu_count() or 1) // 2))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        seeds = [range(first, clients, processes) for first in range(processes)]
        shares = [pool.submit(run_clients, port, cases, share, seconds) for share in seeds]
        readings = watch(client, seconds, lambda: all(share.done() for share in shares))
    outcomes = sum((share.result() for share in shares), Counter[Outcome]())
    state = [*_state(settled(client)), *_readings(readings)]  # before the judge sends anything
    return [*_requests(outcomes, cases, alone, judge), *state]


def _answer_alone(port: int, case: Case) -> Answer:
    answer = ask(port, replace(case, body=case.body | case.alone)).content
    if isinstance(answer, str):
        raise InputError(f"{case.route} failed with no load at all: {answer}")
    return answer


def _requests(
    outcomes: Counter[Outcome], cases: Sequence[Case], alone: Sequence[Answer], judge: Judge
) -> Iterator[Figure]:
    def count(chosen: Sequence[Outcome]) -> int:
        return sum(outcomes[each] for each in chosen)

    def faults(name: str, chosen: Sequence[Outcome]) -> Figure:
        notes = [f"{cases[each.case].route}, case {each.case}: {each.content!r:.300}" for each in chosen[:EXAMPLES]]
        return Figure(name, count(chosen), most=0, notes=notes)

    def of_kind(kind: str) -> list[Outcome]:
        return [each for each in outcomes if each.kind == kind]

    answered = of_kind("answered")
    wrong = [
        each
        for each in answered
        if isinstance(each.content, str) or not judge.accepts(cases[each.case], each.content, alone[each.case])
    ]
    texts = [each for each in answered if cases[each.case].prompt]
    changed = [each for each in texts if each.content != alone[each.case]]
    yield Figure("Answers", count(answered), least=1)
    yield Figure("Hang-ups", count(of_kind("hung up")))
    yield faults("5xx", of_kind("5xx"))
    yield faults("Other refusals", of_kind("refused"))
    yield faults("Cut or lost answers", of_kind("cut"))
    yield faults("Wrong answers", wrong)
    # Near ties are rare in float32, so many changed texts would mean that a seed depends on its neighbours.
    most = 2 if judge.dtype == "float32" else math.inf
    yield Figure("Texts that differ from alone, %", 100 * count(changed) / max(1, count(texts)), most)
    yield Figure(f"Widest tie let pass, nats (of {judge.nats:g})", judge.worst)


def _state(values: dict[str, float]) -> Iterator[Figure]:
    yield Figure("Tokens written", int(values["vllm:generation_tokens_total"]))
    yield Figure("Preemptions", int(values["vllm:num_preemptions_total"]))
    yield Figure("Generations stopped by a hang-up", int(values["abort"]), least=1)
    left = values["vllm:num_requests_running"] + values["vllm:num_requests_waiting"]
    yield Figure("Requests left at the end", int(left), most=0)
    yield Figure("Pages neither free nor reusable, %", 100 * values["vllm:kv_cache_usage_perc"], most=0)


def _readings(readings: Readings) -> Iterator[Figure]:
    health = sorted(readings.health)
    yield Figure("/health not 200", readings.unhealthy, most=0)
    yield Figure("/health at p99, ms", 1000 * health[math.ceil(0.99 * len(health)) - 1], most=100)
    yield Figure("Memory readings", len(readings.memory["host"]), least=8)
    for place, sizes in readings.memory.items():
        if quarter := len(sizes) // 4:  # in the first quarter the caches fill
            early, late = statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])
            yield Figure(f"Memory at the end, {place}, MiB", round(late / 2**20))
            yield Figure(f"Growth from the second quarter, {place}, %", 100 * (late / early - 1), most=5)
