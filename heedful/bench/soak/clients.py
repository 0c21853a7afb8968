"""The clients. They run in processes of their own, so that they delay neither the server nor the clock on /health."""

import contextlib
import http.client
import json
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from heedful.bench.soak.cases import Case

HANG_UPS = 0.2  # of the requests
PATIENCE = 600  # seconds of silence after which an answer counts as lost

Answer = tuple[str, ...] | bytes  # a generation's text token by token, or any other route's body


class Outcome(NamedTuple):
    case: int
    kind: Literal["answered", "hung up", "5xx", "refused", "cut"]
    content: Answer | str = ""  # the answer, or what went wrong


def run_clients(port: int, cases: Sequence[Case], seeds: Sequence[int], seconds: float) -> Counter[Outcome]:
    """A client for each seed. Each sends one request after another, and sees its last one through."""
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(len(seeds)) as threads:
        return sum(threads.map(lambda seed: _client(port, cases, random.Random(seed), deadline), seeds), Counter())


def ask(port: int, case: Case) -> Outcome:
    """One request, seen through."""
    with _connect(port) as connection:
        return _send(connection, 0, case, None)


def _connect(port: int) -> contextlib.AbstractContextManager[http.client.HTTPConnection]:
    """Once closed, it opens again with the next request."""
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE))


def _client(port: int, cases: Sequence[Case], chance: random.Random, deadline: float) -> Counter[Outcome]:
    outcomes: Counter[Outcome] = Counter()
    with _connect(port) as connection:
        while time.monotonic() < deadline:
            number = chance.randrange(len(cases))
            outcome = _send(connection, number, cases[number], chance if chance.random() < HANG_UPS else None)
            outcomes[outcome] += 1
            if outcome.kind != "answered":
                connection.close()
    return outcomes


def _send(connection: http.client.HTTPConnection, number: int, case: Case, fickle: random.Random | None) -> Outcome:
    """A `fickle` client gives up in the middle of a stream, or after 1 ms to 3 s of waiting."""
    body = case.body
    if fickle and case.prompt:  # its answer isn't compared, so it can bring a prompt that no cache has seen
        body = body | {case.prompt: f"{fickle.getrandbits(32)}. {body[case.prompt]}"}
    mid_stream = fickle and case.streamed and fickle.random() < 0.7
    try:
        connection.request("POST", case.route, json.dumps(body), {"Content-Type": "application/json"})
        if fickle and not mid_stream:
            connection.sock.settimeout(10 ** fickle.uniform(-3, 0.5))
        with connection.getresponse() as response:
            if response.status != 200:
                cause = f"{response.status} {response.read()[:200]!r}"
                return Outcome(number, "5xx" if response.status >= 500 else "refused", cause)
            if not fickle:
                return Outcome(number, "answered", _answer(case, response.read()))
            for _ in range(fickle.randint(1, case.new_tokens) if mid_stream else 0):  # an event takes two lines
                response.readline()
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        if not (fickle and not mid_stream and isinstance(error, TimeoutError)):
            return Outcome(number, "cut", repr(error)[:200])
    return Outcome(number, "hung up")


def _answer(case: Case, content: bytes) -> Answer:
    if not case.prompt:
        return content
    if case.streamed:
        events = [line[6:] for line in content.splitlines() if line.startswith(b"data: ")]
        parts = [None if event == b"[DONE]" else json.loads(event) for event in events]
    else:
        whole = json.loads(content)
        parts = whole if case.route == "/" else [whole]
    if failure := next((part for part in parts if part and "error" in part), None):
        raise ValueError(failure["error"])
    pieces, text, reason = (_openai if case.route.startswith("/v1") else _tgi)(parts, case.streamed)
    if len(pieces) != case.new_tokens or reason != "length" or "".join(pieces) != text:
        raise ValueError(f"{len(pieces)} of {case.new_tokens} tokens, ended by {reason}, for the text {text!r}")
    return tuple(pieces)


def _tgi(parts: list[Any], streamed: bool) -> tuple[list[str], str, str]:
    """The tokens' texts, the whole text, and why it ended."""
    details = parts[-1]["details"]
    tokens = [part["token"] for part in parts] if streamed else details["tokens"]
    return [token["text"] for token in tokens], parts[-1]["generated_text"], details["finish_reason"]


def _openai(parts: list[Any], streamed: bool) -> tuple[list[str], str, str]:
    if streamed and parts.pop() is not None:
        raise ValueError("the stream ended without [DONE]")
    choices = [part["choices"][0] for part in parts]
    texts = [choice["text"] for choice in choices]
    return texts if streamed else choices[0]["logprobs"]["tokens"], "".join(texts), choices[-1]["finish_reason"]
