"""A prompt that extends an earlier one gets the output of a cold run."""

import random

import pytest
import torch

from heedful import Engine
from heedful.model.paged.pool import Pool, page_bytes
from heedful.serve.engine.options import Options
from heedful.serve.errors import GenerationError
from tests.scripted import is_empty
from tests.tiny import tiny_converted, tiny_lm

MODELS = {
    "llama": lambda: tiny_lm("softmax", positions="rope", key_shift=False),
    "softmax with key shift": lambda: tiny_lm("softmax"),
    "selective": lambda: tiny_lm("selective"),
    "converted": tiny_converted,
    "dilution": lambda: tiny_lm("dilution"),
    "hybrid": lambda: tiny_lm("softmax", "selective", "dilution", positions="rope"),
}
ASKS = {"max_new_tokens": 6, "ignore_eos": True, "temperature": 0.9, "seed": 3, "repetition_penalty": 1.2}


def ids(length, seed):
    return random.Random(seed).choices(range(3, 300), k=length)


def assert_as_cold(model, *results, **options):
    cold = Engine(model, reuse=False).generate([result.prompt_ids for result in results], **ASKS | options)
    for result, expected in zip(results, cold, strict=True):
        assert result.token_ids == expected.token_ids and expected.cached_tokens == 0
        assert [it.logprob for it in result.tokens] == pytest.approx([it.logprob for it in expected.tokens], abs=1e-3)
    return cold


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_new_questions_and_the_next_turn_skip_what_they_share(model, runs_ahead):
    engine, book = Engine(model), ids(400, 0)
    engine._worker._runner.runs_ahead = runs_ahead  # as on a GPU
    first, second, again = (engine.generate([book + ids(30, seed)], **ASKS)[0] for seed in (1, 2, 1))
    (turn,) = engine.generate([second.prompt_ids + second.token_ids + ids(9, 3)], **ASKS)
    assert first.cached_tokens == 0 and second.cached_tokens >= 256 and again.cached_tokens >= 384 <= turn.cached_tokens
    assert_as_cold(model, first, second, again, turn)
    results, stats = (first, second, again, turn), engine.stats
    assert stats.prefix_hits == sum(result.cached_tokens for result in results)
    assert stats.prefix_queries == stats.prompt_tokens == stats.prefix_hits + stats.tokens_read + len(results)
    assert stats.reusable_pages and is_empty(engine)


def test_samples_share_one_prefill_and_differ(model):
    engine = Engine(model)
    jobs = engine.samples(engine.prepare(ids(300, 0), Options(**ASKS, decoder_input_details=True)), 4)
    engine.start(*jobs)
    results = [job.result() for job in jobs]
    assert engine.stats.tokens_read < 300 + 3 * 64 and len({tuple(result.token_ids) for result in results}) == 4
    assert len(results[0].prompt_logprobs) == 299
    assert_as_cold(model, results[3], seed=results[3].seed)


def test_prompts_that_arrive_together_read_their_common_start_once(model):
    engine = Engine(model)
    results = engine.generate([ids(330, 0) + ids(40 - seed, seed) for seed in range(1, 5)], **ASKS)
    assert [result.cached_tokens for result in results] == [0, 320, 320, 320]
    assert_as_cold(model, *results)


def test_a_prompt_that_is_scored_or_watched_loses_nothing(model):
    engine, prompt = Engine(model), ids(300, 0)
    engine.generate([prompt], **ASKS)
    for options in {"decoder_input_details": True}, {"attention": 3}:
        results = engine.generate([prompt, prompt], **ASKS, **options)
        for result, cold in zip(results, assert_as_cold(model, *results, **options), strict=True):
            assert result.prompt_logprobs == pytest.approx(cold.prompt_logprobs, abs=1e-3)
            assert "attention" not in options or result.tokens[0].attention.weights == pytest.approx(
                cold.tokens[0].attention.weights, abs=1e-4
            )


def test_idle_prefixes_give_way_and_a_full_pool_still_serves_the_next_turn(model):
    engine = Engine(model, cache_gib=(3 * 8 + 1) * page_bytes(model) / 2**30)
    results = [engine.generate([ids(440, seed)], **ASKS)[0] for seed in range(3)]
    results += engine.generate([results[-1].prompt_ids + results[-1].token_ids + [7]], **ASKS)
    assert results[-1].cached_tokens >= 384 and not engine.stats.preemptions and is_empty(engine)
    assert_as_cold(model, *results)


def test_a_copy_that_fails_costs_only_the_request_that_needed_it_and_leaves_no_bad_prefix(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    model = MODELS["dilution"]()
    engine = Engine(model)
    engine.generate([ids(400, 0)], **ASKS)
    beside = engine.start(engine.prepare([5, 6], Options(max_new_tokens=300, ignore_eos=True), streamed=True))
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "copy", fail)
        with pytest.raises(GenerationError, match="OutOfMemoryError"):
            engine.generate([ids(400, 0)], **ASKS)
        uncopied = engine.generate([ids(400, 1)], **ASKS)
    assert_as_cold(model, *uncopied, *engine.generate([ids(400, 0), ids(400, 1)], **ASKS))
    assert len([*beside.read()]) == 299 and is_empty(engine)
