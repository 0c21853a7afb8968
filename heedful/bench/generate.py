"""A Hugging Face model on the engine and on transformers' `generate`: the same prompts, greedy, end tokens ignored.

A rate is the new tokens over the whole time, prefill included. No prompt is used twice on the engine.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from heedful.bench.engine import passages
from heedful.bench.load import tokens_per_second
from heedful.model.lm import LanguageModel
from heedful.serve.engine.engine import Engine

Prompts = list[list[int]]
Rate = Callable[[Prompts, int], float]  # new tokens a second, for so many after each prompt

SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}
# On Hopper, PyTorch prefers cuDNN, which builds a plan for each new key length, and so at every step.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    new: int  # 1 times the prefill, which is then counted in prompt tokens

    def __str__(self) -> str:
        return f"prefill of {self.length}" if self.new == 1 else f"{self.batch} × ({self.length} + {self.new})"

    def measure(self, rate: Rate, batches: Iterator[Prompts], runs: int) -> float:
        return median(rate(next(batches), self.new) for _ in range(runs)) * (self.length if self.new == 1 else 1)


def in_process(engine: Engine) -> dict[str, Rate]:
    def rate(prompts: Prompts, new: int, **options: float) -> float:
        start = time.perf_counter()
        results = engine.generate(prompts, max_new_tokens=new, ignore_eos=True, **options)
        return sum(len(result.token_ids) for result in results) / (time.perf_counter() - start)

    return {"heedful": rate, "sampled": partial(rate, **SAMPLED)}


def over_http(model: LanguageModel, port: int) -> dict[str, Rate]:
    def rate(prompts: Prompts, new: int, **options: float) -> float:
        parameters = {"max_new_tokens": new, "ignore_eos": True} | options
        bodies = [{"inputs": model.tokenizer.decode(prompt), "parameters": parameters} for prompt in prompts]
        return tokens_per_second(port, bodies)

    return {"heedful": rate, "sampled": partial(rate, **SAMPLED)}


def baselines(source: str, device: torch.device) -> dict[str, Rate]:
    """Transformers in each type that could be its fastest."""
    from transformers import AutoModelForCausalLM

    def rate(model: Any, prompts: Prompts, new: int) -> float:
        start, ids = time.perf_counter(), torch.tensor(prompts, device=device)
        settings = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        with sdpa_kernel(WITHOUT_CUDNN), torch.inference_mode():
            written = model.generate(ids, attention_mask=torch.ones_like(ids), **settings).cpu()
        return float((written.numel() - ids.numel()) / (time.perf_counter() - start))

    names = ["bfloat16"] if device.type == "cuda" else ["float32", "bfloat16"]
    models: dict[str, Any] = {name: AutoModelForCausalLM.from_pretrained(source, dtype=name) for name in names}
    return {f"transformers {name}": partial(rate, model.to(device)) for name, model in models.items()}


def compare(
    ours: dict[str, Rate], theirs: dict[str, Rate], books: Sequence[list[int]], cases: Sequence[Case], runs: int
) -> None:
    """Warm both sides up on every case, and then time them."""
    batches, count = [], len(ours) * (runs + 1)
    for number, case in enumerate(cases):
        prompts = passages(books, case.length, case.batch * count * len(cases))[number :: len(cases)]
        batches.append(itertools.cycle([prompts[first::count] for first in range(count)]))
        for name, rate in (ours | theirs).items():
            rate(next(batches[-1]) if name in ours else prompts[::count], min(case.new, 4))
    report(ours, theirs, list(zip(cases, batches, strict=True)), runs)


def report(
    ours: dict[str, Rate], theirs: dict[str, Rate], cases: Sequence[tuple[Case, Iterator[Prompts]]], runs: int
) -> None:
    """Each case has a row. "sampled" is heedful at temperature 0.8 and top-p 0.95."""
    print(f"{'tokens/s':20}", *(f"{name:>10}" for name in ours | theirs), "  greedy gain", sep="  ")
    for case, batches in cases:
        found = {name: case.measure(rate, batches, runs) for name, rate in (ours | theirs).items()}
        gain = found["heedful"] / max(found[name] for name in theirs)
        cells = (f"{rate:{max(len(name), 10)}.0f}" for name, rate in found.items())
        print(f"{case!s:20}", *cells, f"{gain:12.2f}×", sep="  ", flush=True)
