"""The published 209M shape on a GPU. Its weights are random, so eviction and skipping are off."""

import time
from statistics import median

import torch

from heedful.bench.engine import NEW, K, beside_a_stream, rates, warm_engine
from heedful.model.lm import LanguageModel
from heedful.model.lm_config import LMConfig, Operator
from heedful.model.paged.pool import page_bytes
from heedful.model.text.tokenizer import Tokenizer
from heedful.serve.engine.engine import Engine
from heedful.serve.engine.options import Options

SHAPE = {"vocab_size": 50_304, "layers": 24, "width": 768, "hidden": 2048, "heads": 12, "context": 16 * K}
OPERATORS: tuple[Operator, ...] = "selective", "dilution"
DENSE = {"evict": False, "skip": False}
QUESTIONS = 40, 25, 1000  # tokens


def report_steps(device: torch.device, dtype: torch.dtype) -> None:
    print("209M       step ms: 1 × 16K  1 × 128K  16 × 16K   128K prefill: s  longest gap ms  GiB used")
    for operator in OPERATORS:
        model, ids = large_model(operator, device, dtype), _ids(128 * K)
        with warm_engine(model, 128 * K + NEW, _gib(model, 128 * K + NEW), **DENSE) as engine:
            torch.cuda.reset_peak_memory_stats(device)
            gap, unused, long = beside_a_stream(engine, ids)
            peak = (torch.cuda.max_memory_allocated(device) - unused * page_bytes(model)) / 2**30
            steps, seconds = [rates(engine, [ids[: 16 * K]], 0.5).step, long.step], len(ids) / long.prefill
        with warm_engine(model, 16 * K + NEW, _gib(model, 16 * 20 * K), **DENSE) as engine:
            steps.append(rates(engine, [ids[: 16 * K]] * 16, 0.5).step)
        print(
            f"{operator:19}{steps[0]:8.2f}{steps[1]:10.2f}{steps[2]:10.2f}{seconds:18.2f}{gap:16.1f}{peak:10.2f}",
            flush=True,
        )


def report_prefill(device: torch.device, dtype: torch.dtype) -> None:
    for operator in OPERATORS:
        model = large_model(operator, device, dtype)
        with warm_engine(model, 17 * K, _gib(model, 17 * K), **DENSE) as engine:
            took = median(first_token(engine, _ids(16 * K)) for _ in range(7))
        print(f"209M {operator}: a prompt of 16K gets its first token in {took:.1f} ms", flush=True)


def report_reuse(device: torch.device, dtype: torch.dtype, length: int = 64 * K) -> None:
    """Three different questions after one text."""
    for operator in OPERATORS:
        model, text = large_model(operator, device, dtype), _ids(length)
        with warm_engine(model, length + 2 * K, _gib(model, 5 * length), reuse=True, **DENSE) as engine:
            cold, *later = (first_token(engine, text + _ids(question)) for question in QUESTIONS)
        gains = [
            f"of {question} tokens, {took:.1f} ms ({cold / took:.1f}× sooner)"
            for question, took in zip(QUESTIONS[1:], later, strict=True)
        ]
        print(f"209M {operator}, {length} tokens: first question {cold:.0f} ms; another", "; ".join(gains), flush=True)


def first_token(engine: Engine, prompt: list[int]) -> float:
    """Milliseconds."""
    job, start = engine.prepare(prompt, Options(max_new_tokens=1)), time.perf_counter()
    engine.start(job).result()
    return 1000 * (time.perf_counter() - start)


def large_model(operator: Operator, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    config = LMConfig.parse(SHAPE | {"operators": [operator]})
    with device:
        model = LanguageModel(config, Tokenizer.absent(config.vocab_size)).place(device, dtype)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(std=0.02)
    return model


def _ids(length: int) -> list[int]:
    return torch.randint(SHAPE["vocab_size"], (length,)).tolist()


def _gib(model: LanguageModel, tokens: int) -> float:
    return (tokens // 64 + 2) * model.config.layers * page_bytes(model) / 2**30
