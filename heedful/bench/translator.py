"""A translator's latency over HTTP, and its throughput beside transformers."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from heedful.bench.server import running_server
from heedful.model.errors import InputError
from heedful.model.translation.base import Translator
from heedful.training.translation.evaluate import HeldOut

REQUESTS = 200
SHORT = 8  # words
BASELINE_BATCH = 32  # sentences


def report(source: str, model: Translator, test: HeldOut, baseline: str, beam_size: int) -> None:
    """`source` is where `model` was loaded from, so that a server can load it too."""
    theirs = _transformers(baseline, test.languages, model.device, beam_size)
    threads = f", {torch.get_num_threads()} threads" * (model.device.type == "cpu")
    print(f"{'-'.join(test.languages)} on {model.device}{threads}, beam size {beam_size}")

    times = sorted(_request_times(source, model, test, beam_size))
    median, slow = statistics.median(times), times[len(times) * 95 // 100]
    print(f"one short sentence over HTTP: median {median:.1f} ms, 95th percentile {slow:.1f} ms", flush=True)

    def ours(sentences: Sequence[str]) -> list[str]:
        return model.translate(sentences, source=test.languages[0], target=test.languages[1], beam_size=beam_size)

    rates = []
    for name, translate in ((source, ours), (f"transformers with {baseline}", theirs)):
        translate(test.sources[:8])  # warm-up
        started = time.perf_counter()
        translations = translate(test.sources)
        rates.append(len(translations) / (time.perf_counter() - started))
        scores = test.score(translations)
        print(f"{name}: {rates[-1]:.1f} sentences/s, BLEU {scores.bleu:.1f}, chrF {scores.chrf:.1f}", flush=True)
    print(f"{len(test.sources)} sentences: {rates[0] / rates[1]:.1f} times the speed of transformers")


def _request_times(source: str, model: Translator, test: HeldOut, beam_size: int) -> list[float]:
    """Milliseconds for each of some different sentences, one at a time, after one request that is not counted."""
    short = [sentence for sentence in test.sources if len(sentence.split()) <= SHORT] or test.sources
    fields = {"source": test.languages[0], "target": test.languages[1], "beam_size": beam_size}
    dtype, times = str(model.dtype).removeprefix("torch."), []
    with running_server([f"--model={source}", f"--device={model.device}", f"--dtype={dtype}"]) as client:
        for sentence in [short[-1], *short[:: len(short) // REQUESTS + 1]]:
            started = time.perf_counter()
            client.post("/translate", json={"q": sentence, **fields}).raise_for_status()
            times.append(1000 * (time.perf_counter() - started))
    return times[1:]


def _transformers(
    name: str, languages: tuple[str, str], device: torch.device, beam_size: int
) -> Callable[[Sequence[str]], list[str]]:
    """`generate` as a careful user calls it, on batches of similar length. None of heedful's code is in its way."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        network = AutoModelForSeq2SeqLM.from_pretrained(name, use_safetensors=True).to(device)
    except ValueError as error:
        raise InputError(f"--baseline: {name} is not a translation model: {str(error).splitlines()[0]}") from None
    tasks, task = getattr(network.config, "task_specific_params", None), "translation_{}_to_{}".format(*languages)
    if tasks and task not in tasks:
        raise InputError(f"--baseline: {name} does not translate {'-'.join(languages)}; choose a model that does")
    prefix = tasks[task].get("prefix", "") if tasks else ""
    search = {"num_beams": beam_size, "do_sample": False} | ({"early_stopping": True} if beam_size > 1 else {})

    def translate(sentences: Sequence[str]) -> list[str]:
        by_length, found = sorted(sentences, key=len), []
        for start in range(0, len(by_length), BASELINE_BATCH):
            texts = [prefix + sentence for sentence in by_length[start : start + BASELINE_BATCH]]
            batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
            written = network.generate(**batch, **search, max_new_tokens=3 * batch.input_ids.shape[1] + 10)
            found += tokenizer.batch_decode(written, skip_special_tokens=True)
        translations = dict(zip(by_length, found, strict=True))
        return [translations[sentence] for sentence in sentences]

    return translate
