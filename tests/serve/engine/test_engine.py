import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import heedful
from heedful import Engine, InputError
from heedful.model.paged.pool import Pool, page_bytes
from heedful.serve.engine import job as job_module
from heedful.serve.engine import pace, prefiller, worker
from heedful.serve.engine.options import Options
from heedful.serve.engine.pace import Pace
from heedful.serve.engine.reading import read_batches
from heedful.serve.errors import GenerationError, UnavailableError
from tests.definition import defined
from tests.live import wait_until
from tests.scripted import Gate, Scripted, is_empty
from tests.tiny import TEXT, tiny_lm

ROOT = Path(__file__).parents[3]
LONG = " ".join(TEXT * 6)
MIXES = [("selective",), ("dilution",), ("softmax", "selective", "dilution")]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(pace.PACES, "cpu", Pace(least=16, most=48, area=16384, overhead=4096))


@pytest.mark.parametrize("operators", MIXES)
def test_greedy_tokens_and_scores_match_the_model_without_a_cache(operators, monkeypatch):
    monkeypatch.setattr(prefiller, "LOGITS_AT_ONCE", 2000)
    model = tiny_lm(*operators)
    options = {"max_new_tokens": 40, "ignore_eos": True, "decoder_input_details": True}
    for prompt, result in zip([LONG, "a"], heedful.Engine(model).generate([LONG, "a"], **options), strict=True):
        ids = torch.tensor(model.encode(prompt) + result.token_ids)
        logprobs = model(ids[None, :-1])[0].log_softmax(-1)
        assert result.token_ids == logprobs[-40:].argmax(-1).tolist()
        found = torch.tensor(result.prompt_logprobs + [token.logprob for token in result.tokens])
        torch.testing.assert_close(found, logprobs.gather(1, ids[1:, None])[:, 0], atol=1e-3, rtol=0)
        assert str(result) == result.text == model.tokenizer.decode(result.token_ids)


def test_scoring_holds_few_logits_at_once(monkeypatch):
    model, sizes = tiny_lm(), []
    monkeypatch.setattr(prefiller, "LOGITS_AT_ONCE", 2000)
    model.final_norm.register_forward_hook(lambda _, __, x: sizes.append(x.numel() // model.config.width))
    Engine(model).generate(LONG, max_new_tokens=1, decoder_input_details=True)
    assert max(sizes) * model.config.vocab_size <= 2000


def test_eviction_shrinks_the_cache_and_keeps_the_output():
    kept, full = (Engine(tiny_lm(), evict=evict).generate(LONG, max_new_tokens=40) for evict in (True, False))
    assert kept.token_ids == full.token_ids and kept.cache_kept < 0.7 and full.cache_kept == 1


@pytest.mark.parametrize("operators", MIXES)
def test_attention_is_the_mean_over_layers_and_heads_at_the_original_positions(operators):
    model, sights = tiny_lm(*operators), []
    result = Engine(model).generate(LONG, max_new_tokens=40, attention=5, ignore_eos=True)
    model.features(torch.tensor([result.prompt_ids + result.token_ids[:-1]]), observer=sights.append)
    rows = torch.stack([defined(it.operator, it.q[0], it.k[0], "weights") for it in sights]).mean((0, 1))[-40:]
    for token, row in zip(result.tokens, rows, strict=True):
        assert token.attention.weights == pytest.approx(row.topk(5).values.tolist(), abs=1e-4)
        assert token.attention.weights == pytest.approx(row[token.attention.positions].tolist(), abs=1e-4)


def test_requests_that_do_not_ask_for_attention_do_not_pay_for_it(monkeypatch):
    monkeypatch.delattr(Pool, "gaze")
    assert Engine(tiny_lm()).generate("The red lantern", max_new_tokens=2).tokens[0].attention is None


def test_concurrent_requests_share_each_step():
    model = tiny_lm()
    gate = Gate(model)
    Engine(model).generate([[1, 5], [1, 6], [1, 7]], max_new_tokens=50, ignore_eos=True)
    assert [len(call) for call in gate.calls].count(3) >= 45


@pytest.mark.parametrize("options", [{"seed": 31, "temperature": 0.9, "repetition_penalty": 1.2}, {}])
def test_a_result_does_not_depend_on_its_neighbours(options):
    engine = Engine(tiny_lm())
    alone = engine.generate("Snow is", max_new_tokens=20, **options)
    unlike = [{"top_n_tokens": 3}, {"typical_p": 0.5}, {"frequency_penalty": 1}, {"attention": 2}, {}]
    texts = [*TEXT, LONG, "Snow is"]
    others = [
        engine.submit(text, max_new_tokens=30, do_sample=True, **it) for text, it in zip(texts, unlike, strict=True)
    ]
    assert engine.generate("Snow is", max_new_tokens=20, **options).token_ids == alone.token_ids
    drawn = others[-1].result()
    assert drawn.token_ids[:20] != alone.token_ids
    assert engine.generate("Snow is", max_new_tokens=30, do_sample=True, seed=drawn.seed).token_ids == drawn.token_ids


def gib_for(model, pages):
    return (pages + 1) * page_bytes(model) / 2**30


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("operators", MIXES)
def test_preempted_requests_resume_with_the_same_output(operators, runs_ahead):
    model, prompts = tiny_lm(*operators), [TEXT[0], LONG[:300], TEXT[1], TEXT[2]]
    model.blocks[0].attention.gain[0] = model.blocks[2].attention.gain[0] = 0.2  # so that their keys die slowly
    options = {"seed": 5, "temperature": 0.8, "frequency_penalty": 0.5, "decoder_input_details": True, "attention": 1}
    options |= {"max_new_tokens": 130, "stop": ["qq"], "ignore_eos": True}
    tight = Engine(model, cache_gib=gib_for(model, 14))
    tight._worker._runner.runs_ahead = runs_ahead  # as on a GPU
    for found, expected in zip(
        tight.generate(prompts, **options), Engine(model).generate(prompts, **options), strict=True
    ):
        assert found.token_ids == expected.token_ids
        assert found.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)
    assert tight.stats.preemptions and is_empty(tight)


def test_a_step_that_ran_ahead_of_a_stop_is_dropped():
    engine = Engine(Scripted("a", "b", "c"))
    engine._worker._runner.runs_ahead = True
    stopped, other = engine.submit("go", stop="b"), engine.submit("go", max_new_tokens=9)
    assert (stopped.result().text, other.result().text) == ("ab", "abc" * 3)
    wait_until(lambda: is_empty(engine))


def test_eviction_lets_in_a_prompt_that_the_whole_cache_could_not_hold():
    model, prompt = tiny_lm(), " ".join([LONG] * 4)
    size = gib_for(model, 15)
    expected = Engine(model).generate(prompt, max_new_tokens=9)
    assert Engine(model, cache_gib=size).generate(prompt, max_new_tokens=9).token_ids == expected.token_ids
    with pytest.raises(InputError, match=r"the 320 tokens that fit in .* GiB of cache"):
        Engine(model, cache_gib=size, evict=False).generate(prompt, max_new_tokens=9)


def test_a_request_that_does_not_fit_alone_fails_and_the_next_runs():
    model = tiny_lm()
    for block in model.blocks:
        block.attention.gain[0] = 0  # head 0 casts no votes, so no key dies
    engine = Engine(model, cache_gib=gib_for(model, 6))
    for prompt, new in (LONG, 1), ("a", 200):
        with pytest.raises(InputError, match=r"leave no room in .* GiB of cache, even after eviction"):
            engine.generate(prompt, max_new_tokens=new, ignore_eos=True)
    assert len(engine.generate("a", max_new_tokens=120, ignore_eos=True).token_ids) == 120 and is_empty(engine)


def test_logits_that_are_not_finite_fail_their_request_and_poison_no_other():
    model = tiny_lm("dilution", "selective")
    engine, embed = Engine(model), model.embed
    expected = engine.generate([[1, 8]], max_new_tokens=20)[0]
    model.embed = lambda ids, step: embed(ids, step).masked_fill(ids[..., None] == 0, torch.nan)
    bad, beside = engine.submit([1, *[0] * 99]), engine.submit([1, 8], max_new_tokens=20)
    with pytest.raises(GenerationError, match="not finite"):
        bad.result()
    assert beside.result().token_ids == engine.generate([[1, 8]], max_new_tokens=20)[0].token_ids == expected.token_ids


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["Good day", ""], {}, "prompts.1: the prompt is empty"),
        ([[]], {}, "prompts.0: the prompt is empty"),
        ([[11, 4_000_000]], {}, "between 0 and"),
        ([[11, -1]], {}, "between 0 and"),
        ([[1.5]], {}, "list of token ids"),
        ([b"bytes"], {}, "list of token ids"),
        ([11, 12], {}, "list of token ids"),
        (["a\ud800"], {}, "surrogate"),
        (["a"], {"max_tokens": 3}, "max_tokens"),
        ([[1] * 250], {"max_new_tokens": 7}, "250 prompt tokens and max_new_tokens 7 make 257, over .* 256"),
        ([[1] * 256], {}, "256 prompt tokens leave no room"),
    ],
)
def test_bad_prompts_are_refused_before_any_runs(prompts, options, message):
    model = tiny_lm()
    gate, engine = Gate(model), Engine(model, max_context=256)
    with pytest.raises(InputError, match=message):
        engine.generate(prompts, **options)
    assert not gate.calls
    assert len(engine.generate([[1] * 250], max_new_tokens=6, ignore_eos=True)[0].token_ids) == 6


def test_a_huge_text_is_never_tokenised_whole(monkeypatch):
    model, read = tiny_lm(), []
    engine, text, encode = Engine(model, max_context=256), LONG * 100, model.encode
    monkeypatch.setattr(model, "encode", lambda text: read.append(len(text)) or encode(text))
    with pytest.raises(InputError, match="limit of 256"):
        engine.generate(text)
    for keep in (1, 2, 100):
        ids = engine.generate(text, truncate=keep, max_new_tokens=1).prompt_ids
        assert len(ids) == keep and ids == [model.tokenizer.bos, *encode(text)[::-1][: keep - 1][::-1]]
    assert len(read) == 3 and max(read) < len(text) / 10


@pytest.mark.parametrize(("context", "written"), [(50, 48), (2000, 1024)])
def test_the_default_length_is_what_fits_up_to_1024(context, written):
    assert Engine(Scripted("x"), max_context=context).generate([[1, 9]])[0].text == "x" * written


def test_a_cancelled_task_stops_its_job_and_frees_its_cache():
    model = tiny_lm()
    gate, engine = Gate(model), Engine(model)

    async def give_up():
        assert len((await engine.submit("a", max_new_tokens=2).wait()).token_ids) == 2
        gate.shut()
        task = asyncio.create_task(engine.submit(LONG, max_new_tokens=900).wait())
        await asyncio.to_thread(wait_until, lambda: len(gate.calls) == 4)
        assert engine.stats.free_pages < engine.stats.pages
        task.cancel()

    asyncio.run(give_up())
    gate.open()
    wait_until(lambda: not engine.busy)
    assert len(gate.calls) == 4 and is_empty(engine)


def test_a_stream_pauses_for_a_slow_reader_while_others_run():
    engine = Engine(Scripted("a", "b", "c"))
    job = engine.start(engine.prepare("go", Options(max_new_tokens=900), streamed=True))
    wait_until(lambda: job.paused)
    assert engine.generate("go", max_new_tokens=30).text == "abc" * 10
    assert len(job.output) == job_module.BUFFER
    assert "".join(token.text for token in job.read()) + job.result().tokens[-1].text == "abc" * 300


def test_a_stream_that_is_never_read_gives_up_its_room(monkeypatch):
    monkeypatch.setattr(worker, "PATIENCE", 0.05)
    engine = Engine(Scripted("a"))
    with pytest.raises(GenerationError, match="not read"):
        engine.start(engine.prepare("go", Options(), streamed=True)).result()
    assert is_empty(engine)


def test_a_failed_step_fails_only_the_requests_in_it():
    model = Scripted("a")
    gate, engine = Gate(model), Engine(model)
    gate.fails_on = 99
    before, failing, after = (engine.submit([token, 98], max_new_tokens=50) for token in (98, 99, 100))
    with pytest.raises(GenerationError, match="OutOfMemoryError"):
        failing.result()
    assert before.result().text == after.result().text == "a" * 50 and engine.alive and not engine.busy


def test_closing_ends_every_request():
    with Engine(Scripted("a")) as engine:
        job = engine.start(engine.prepare("go", Options(), streamed=True))
    for attempt in (job.result, lambda: engine.generate("go")):
        with pytest.raises(UnavailableError, match="closed"):
            attempt()


def test_an_engine_that_is_dropped_leaves_no_thread():
    before = set(threading.enumerate())
    Engine(tiny_lm()).generate("a", max_new_tokens=2)
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("context", [2, 40, 4096])
def test_warming_up_fits_any_context(context):
    model = tiny_lm(layers=1)
    gate = Gate(model)
    Engine(model, max_context=context).warm_up()
    assert max(map(len, gate.calls)) == min(max(context - 2, 1), 48)


@pytest.mark.parametrize("limits", [{"max_context": 1}, *({"cache_gib": x} for x in (0, 1e-12, torch.nan, torch.inf))])
def test_impossible_limits_are_refused(limits):
    with pytest.raises(InputError, match=next(iter(limits))):
        Engine(tiny_lm(), **limits)


def test_a_job_cancelled_before_its_prefill_harms_no_other():
    engine = Engine(tiny_lm())
    stream = engine.submit("a", max_new_tokens=400, ignore_eos=True)
    engine.generate(LONG * 3, max_new_tokens=1)  # leaves a used row behind
    (job := engine.prepare([1], Options())).cancel()
    engine.start(job)
    assert len(stream.result().token_ids) == 400


def test_many_short_prompts_decode_in_full_batches_whatever_the_queue_limit():
    model = tiny_lm(layers=1)
    gate = Gate(model)
    Engine(model, max_queue=4).generate([[1, 5, 6]] * 200, max_new_tokens=8, ignore_eos=True)
    assert len(gate.calls) - 200 < 60 and max(map(len, gate.calls)) > 100


def test_a_reader_whose_loop_has_closed_loses_only_its_own_job():
    model, loop = Scripted("a"), asyncio.new_event_loop()
    gate, engine = Gate(model), Engine(model)
    gate.shut()
    job, other = engine.start(engine.prepare("go", Options(), streamed=True)), engine.submit("go", max_new_tokens=9)
    batches = read_batches([job], 60, lambda: 0)
    loop.run_until_complete(asyncio.wait([loop.create_task(anext(batches))], timeout=0.05))
    loop.close()
    gate.open()
    assert other.result().text == "a" * 9 and job.future.cancelled()


def test_it_outlives_the_main_thread_and_does_not_hold_up_the_exit():
    program = """
import threading, heedful
from tests.tiny import tiny_lm
engine = heedful.Engine(tiny_lm())
def later():
    threading.main_thread().join()
    print(len(engine.generate("a", max_new_tokens=3, ignore_eos=True).token_ids))
    engine.submit("a", max_new_tokens=130_000, ignore_eos=True)
threading.Thread(target=later).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, timeout=60) == b"3\n"


def test_float64_is_refused():
    with pytest.raises(InputError, match="float64"):
        Engine(tiny_lm().double())
