"""What the routes ask of the engine beyond plain generation."""

import asyncio

import pytest
import torch

from heedful import Engine, InputError
from heedful.model.lm import LanguageModel
from heedful.model.paged.pool import page_bytes
from heedful.model.text.tokenizer import Tokenizer
from heedful.serve.engine import budget
from heedful.serve.engine.options import Options
from heedful.serve.engine.reading import read_batches
from heedful.serve.engine.results import Generation
from heedful.serve.errors import GenerationError, UnavailableError
from tests.live import wait_until
from tests.scripted import EOS, Gate, Scripted, is_empty
from tests.tiny import TEXT, tiny_lm


def test_a_text_far_too_long_is_refused_by_its_beginning(monkeypatch):
    model, read = tiny_lm(), []
    engine, text, encode = Engine(model, max_context=100), " ".join(TEXT * 200), model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "longest", 10**4)  # so that the count of characters tells nothing
    monkeypatch.setattr(model.tokenizer, "encode", lambda text, *more: read.append(len(text)) or encode(text, *more))
    with pytest.raises(InputError, match=f"{len(text)} characters make at least"):
        engine.generate(text)
    assert 0 < sum(read) < len(text) / 10


def test_scoring_alone_fills_the_context_and_takes_its_top_tokens_from_the_same_numbers():
    model, prompt = tiny_lm(), list(range(3, 103))
    engine, asks = Engine(model, max_context=100), {"max_new_tokens": 0, "decoder_input_details": True}
    result, single = engine.generate([prompt, [5]], top_n_tokens=3, **asks)
    logprobs = model(torch.tensor([prompt[:-1]]))[0].log_softmax(1)
    assert (result.tokens, result.text, result.finish_reason, single.prompt_logprobs) == ([], "", "length", [])
    assert result.prompt_logprobs == pytest.approx(logprobs[range(99), prompt[1:]].tolist(), abs=1e-3)
    assert [top[0][0] for top in result.prompt_top] == logprobs.argmax(1).tolist()
    (greedy,) = engine.generate([[3, result.prompt_top[0][0][0]]], top_n_tokens=1, **asks)
    assert greedy.prompt_logprobs[0] == greedy.prompt_top[0][0][1] and is_empty(engine)


def test_min_tokens_holds_back_end_tokens_and_stops():
    engine = Engine(Scripted("a", EOS))
    assert len(engine.generate("go", min_tokens=1).token_ids) == 2
    assert engine.model.tokenizer.eos not in engine.generate("go", min_tokens=5).token_ids[:5]
    assert Engine(Scripted("a", "b")).generate("go", stop="b", min_tokens=3).text == "abab"


def test_any_end_token_ends_the_text_and_adds_nothing_to_it():
    model = Scripted("a", "b", "c")
    model.end_tokens |= {model.script[1]}
    result = Engine(model).generate("go")
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("a", "eos_token", 2)


def test_padding_rows_are_never_chosen_or_listed():
    model = tiny_lm(vocab_size=2000)
    options = {"max_new_tokens": 60, "temperature": 9.0, "top_n_tokens": 20, "repetition_penalty": 1.1}
    (result,) = Engine(model).generate([[1, 1999]], decoder_input_details=True, ignore_eos=True, **options)
    tops = [*result.prompt_top, *(token.top for token in result.tokens)]
    assert max(result.token_ids + [token for top in tops for token, _ in top]) < len(model.tokenizer)


def test_a_model_with_no_tokenizer_and_a_limit_of_its_own_runs_on_ids():
    config = tiny_lm(max_context=50).config
    engine = Engine(LanguageModel(config, Tokenizer.absent(config.vocab_size)).place(torch.device("cpu")))
    (result,) = engine.generate([range(20)], truncate=8)
    assert (result.prompt_ids, len(result.token_ids), result.text) == (list(range(12, 20)), 42, "")
    for prompt, options, message in [
        ("text " * 99, {}, "--tokenizer"),
        ([1], {"stop": "x"}, "--tokenizer"),
        ([1], {"max_new_tokens": 50}, "model's context limit of 50"),
        ([1], {"min_tokens": 50}, "at most 49"),
        ([1], {"logit_bias": {config.vocab_size: 1}}, "logit_bias"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.generate([prompt], **options)


def test_several_streams_are_read_together_and_one_failure_ends_them_all():
    model = Scripted("a", "b")
    gate, engine = Gate(model), Engine(model)

    async def read(jobs):
        engine.start(*jobs)
        return [item async for batch in read_batches(jobs, 9, lambda: 0) for item in batch]

    items = asyncio.run(read([engine.prepare("go", Options(max_new_tokens=new), streamed=True) for new in (0, 600)]))
    assert [(index, type(it)) for index, it in items if index == 0] == [(0, Generation)]
    assert "".join(it.text for index, it in items if index == 1) == "ab" * 299 + "a" + "ab" * 300
    gate.fails_on = 99
    jobs = [engine.prepare([token, 98], Options(max_new_tokens=9999), streamed=True) for token in (98, 99)]
    with pytest.raises(GenerationError):
        asyncio.run(read(jobs))
    assert jobs[0].future.cancelled()


def test_each_request_is_reported_once_with_times_that_add_up():
    model, timings = tiny_lm(), []
    gate, engine = Gate(model), Engine(model)
    engine.watch(timings.append)
    engine.warm_up()
    assert not timings and engine.stats.tokens_read == engine.stats.reusable_pages == 0
    engine.generate(" ".join(TEXT * 6), max_new_tokens=5, ignore_eos=True)
    engine.submit("a", max_new_tokens=9999, ignore_eos=True).cancel()
    wait_until(lambda: not engine.busy)
    gate.fails_on = 99
    engine.submit([99, 98])
    wait_until(lambda: len(timings) == 3)
    assert sorted(timing.outcome for timing in timings) == ["abort", "error", "length"] and engine.stats.keys_evicted
    whole = next(timing for timing in timings if timing.outcome == "length")
    assert (whole.new_tokens, len(whole.gaps)) == (5, 4) and min(whole.queued, whole.prefill, *whole.gaps) >= 0
    assert whole.queued + whole.prefill == pytest.approx(whole.first_token)
    assert whole.first_token + whole.decode <= whole.total


def test_a_dead_engine_says_so_and_ends_the_requests_that_wait(monkeypatch):
    model = Scripted("a")
    gate, engine = Gate(model), Engine(model)
    gate.shut()
    jobs = [engine.submit("go") for _ in range(130)]
    gate.wait_for_call()
    assert engine.stats.waiting
    monkeypatch.setattr(engine._worker.scheduler, "next_turn", None)
    gate.open()
    for attempt in (*(job.result for job in jobs), lambda: engine.generate("go")):
        with pytest.raises(UnavailableError, match="died"):
            attempt()
    assert not engine.alive


def test_models_split_a_budget_by_the_cost_of_a_context(monkeypatch):
    monkeypatch.setattr(budget, "_memory", lambda _: 64 * budget.GIB)
    small, deep, wide = tiny_lm(layers=1), tiny_lm(layers=3), tiny_lm(heads=32, head_dim=128, layers=2)
    roomy = budget.cache_budgets([small, deep], 8)
    assert sum(roomy) == pytest.approx(8) and roomy[1] - roomy[0] == pytest.approx(2 * 2049 * page_bytes(small) / 2**30)
    assert budget.cache_budgets([small, wide], None) == pytest.approx([4, 8], rel=0.02)
    monkeypatch.setattr(budget, "_memory", lambda _: 2 * budget.GIB)
    assert budget.cache_budgets([small, deep], None) == [0.5, 0.5]


def test_a_small_budget_starves_no_model_with_a_short_context():
    models = [tiny_lm("softmax", max_context=1024), *[tiny_lm(heads=32, head_dim=128)] * 3]
    shares = budget.cache_budgets(models, 0.25)
    assert sum(shares) == pytest.approx(0.25) and shares[1] == pytest.approx(shares[3])
    assert Engine(models[0], cache_gib=shares[0]).max_context == 1024
