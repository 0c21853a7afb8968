"""Streams over HTTP, timed by their clients, on passages of real books."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import httpx

from heedful.bench.figures import language_models, longest_gap, setting
from heedful.bench.load import tokens_per_second
from heedful.model.errors import InputError

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "seed": 0, "ignore_eos": True, "details": True}


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    first_token: float  # seconds from sending the request
    rate: float  # tokens per second after the first
    cache_kept: float
    text: str


def report(client: httpx.Client, books: Sequence[str], lengths: Sequence[int], new_tokens: int, runs: int) -> None:
    """Print a row for each language model and prompt length, then the start of what each wrote."""
    info = client.get("/info").json()
    print(f"{setting(info)}; {new_tokens} new tokens; medians of {runs}")
    names = language_models(info)
    width, samples = max(map(len, ["model", *names])), []
    print(f"{'model':{width}}  prompt tokens  first token ms  tokens/s  cache kept")
    for name in names:
        time_stream(client, name, "Once upon a time", 2)  # a process's first request pays for lazy imports
        for length in lengths:
            prompts = [passage(client, name, books, length, run) for run in range(runs)]
            timings = [time_stream(client, name, prompt, new_tokens) for prompt in prompts]
            print(
                f"{name:{width}}  {median(timing.prompt_tokens for timing in timings):13.0f}"
                f"  {median(timing.first_token for timing in timings) * 1000:14.1f}"
                f"  {median(timing.rate for timing in timings):8.1f}"
                f"  {median(timing.cache_kept for timing in timings):10.1%}",
                flush=True,
            )
            samples.append(f"\n{name}, after {length} tokens ending {prompts[0][-100:]!r}:\n{timings[0].text[:300]!r}")
    print(*samples, sep="\n")


def report_load(
    client: httpx.Client, books: Sequence[str], clients: int, length: int, new_tokens: Sequence[int]
) -> None:
    """The default model's rate for many clients at once, prefill included."""
    name = client.get("/info").json()["model_id"]
    prompts = [passage(client, name, books, length, run) for run in range(clients)]
    for new in new_tokens:
        bodies = [{"inputs": prompt, "parameters": SAMPLING | {"max_new_tokens": new}} for prompt in prompts]
        rate = tokens_per_second(client.base_url.port or 80, bodies)
        print(f"{name}, {clients} clients, {length} prompt tokens and {new} new ones: {rate:.0f} tokens/s", flush=True)


def report_gap(client: httpx.Client, books: Sequence[str], length: int) -> None:
    """The longest wait between a running stream's tokens, from the sending of a long prompt to its first token."""
    name = client.get("/info").json()["model_id"]
    long = json.dumps({"inputs": passage(client, name, books, length, 0), "parameters": {"max_new_tokens": 1}})
    body = {"inputs": "It was late, and", "parameters": SAMPLING | {"max_new_tokens": length}}
    with client.stream("POST", "/generate_stream", json=body) as answer, ThreadPoolExecutor(1) as other:
        events = (line for line in answer.iter_lines() if line.startswith("data: "))
        next(events)
        prefill = other.submit(client.post, "/generate", content=long, headers={"Content-Type": "application/json"})
        times = [time.perf_counter()]
        while not prefill.done() and next(events, None):
            times.append(time.perf_counter())
    prefill.result().raise_for_status()
    gap, took = longest_gap(times), times[-1] - times[0]
    print(f"{name}, a stream beside a prompt of {length} tokens ({took:.2f} s): longest gap {gap:.1f} ms")


def passage(client: httpx.Client, model: str, books: Sequence[str], length: int, run: int) -> str:
    """`length` tokens that end between two words. Each run has its own, from the longest books."""
    lap, place = divmod(run, len(books))
    book = sorted(books, key=len, reverse=True)[place]
    before = book[: int(len(book) * 0.9 * 0.99**lap)].rsplit(" ", 1)[0][-32 * length :]
    answer = client.post("/tokenize", json={"model": model, "inputs": before, "parameters": {"truncate": length}})
    if answer.is_error:
        raise InputError(f"--text: {answer.json()['error']}")
    if len(tokens := answer.json()) < length:
        raise InputError(f"--text: a book gave {len(tokens)} tokens of the {length} wanted; bring a longer one")
    return "".join(token["text"] for token in tokens)


def time_stream(client: httpx.Client, model: str, prompt: str, new_tokens: int) -> Timing:
    body = {"model": model, "inputs": prompt, "stream": True, "parameters": SAMPLING | {"max_new_tokens": new_tokens}}
    start = time.perf_counter()
    with client.stream("POST", "/generate", json=body) as answer:
        if answer.is_error:
            raise InputError(json.loads(answer.read())["error"])
        arrivals = [(time.perf_counter(), line) for line in answer.iter_lines() if line.startswith("data: ")]
    last = json.loads(arrivals[-1][1].removeprefix("data: "))
    if "error" in last:
        raise httpx.HTTPError(last["error"])
    rate, details = (len(arrivals) - 1) / (arrivals[-1][0] - arrivals[0][0]), last["details"]
    return Timing(details["input_length"], arrivals[0][0] - start, rate, details["cache_kept"], last["generated_text"])
