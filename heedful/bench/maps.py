"""Maps over HTTP, timed by the client up to the answer's last byte, each beside the prefill of the same input."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from heedful.bench.figures import language_models, longest_gap, setting
from heedful.bench.serve import passage
from heedful.model.errors import InputError

STREAMED = 100  # tokens


def report(client: httpx.Client, text: str, length: int) -> None:
    """For each language model, a row for every layer. Each starts a word later, so that its first map is cold."""
    info = client.get("/info").json()
    print(f"{setting(info)}; {length} tokens; all heads, as JSON; ms")
    for name in language_models(info):
        layers = client.post("/attention-map", json={"model": name, "text": "Once", "max_size": 1}).json()["layers"]
        words = passage(client, name, [text], length, 0).split(" ")
        *prompts, warm, fresh = (" ".join(words[skipped:]) for skipped in range(len(layers) + 2))
        _prefill(client, name, warm)  # the first long input pays for its memory
        _timed(client, "/attention-map", model=name, text=warm, layers=layers[1:2] or [0])
        print(f"\n{name}\nlayer  prefill  first map  ratio" + "".join(f"  {zoom:>7}" for zoom in _zooms(length)))
        for layer, prompt in enumerate(prompts):
            asked = {"model": name, "text": prompt, "layers": [layer]}
            prefill, first = _prefill(client, name, prompt), _timed(client, "/attention-map", **asked)
            zooms = [_timed(client, "/attention-map", **asked, **zoom) for zoom in _zooms(length).values()]
            row = f"{layer:5}  {prefill:7.0f}  {first:9.0f}  {first / prefill:5.2f}"
            print(row + "".join(f"  {zoom:7.0f}" for zoom in zooms), flush=True)
        alone = _stream(client, name)
        with ThreadPoolExecutor(1) as other:
            overview = other.submit(_timed, client, "/attention-map", model=name, text=fresh, max_size=32)
            print(f"a stream alone: {alone}; beside a map of all layers: {_stream(client, name)}", end="")
            print(" (the map ended first)" * overview.done(), flush=True)
            overview.result()


def _zooms(length: int) -> dict[str, dict[str, Any]]:
    """Windows at the end of the text, where rows are longest, and the other views of all of it."""
    end = length - min(length // 2, 128)  # the later layers' texts are a few words short
    windows = {"whole": 0, "half": end // 2, "eighth": end - end // 8, "tokens": max(end - 512, 0)}
    zooms: dict[str, dict[str, Any]] = {
        name: {"queries": [start, end], "keys": [start, end]} for name, start in windows.items()
    }
    return zooms | {"plain": {"view": "plain"}, "history": {"view": "history"}}


def _stream(client: httpx.Client, model: str) -> str:
    body = {
        "model": model,
        "inputs": "It was late, and",
        "parameters": {"max_new_tokens": STREAMED, "ignore_eos": True},
    }
    with client.stream("POST", "/generate_stream", json=body) as answer:
        times = [time.perf_counter() for line in answer.iter_lines() if line.startswith("data:")]
    return f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens/s, longest gap {longest_gap(times):.0f} ms"


def _prefill(client: httpx.Client, model: str, prompt: str) -> float:
    return _timed(client, "/generate", model=model, inputs=prompt, parameters={"max_new_tokens": 1})


def _timed(client: httpx.Client, route: str, **body: Any) -> float:
    start = time.perf_counter()
    answer = client.post(route, json=body)
    if answer.is_error:
        raise InputError(f"{route}: {answer.json()['error']}")
    return (time.perf_counter() - start) * 1000
