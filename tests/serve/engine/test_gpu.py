"""The engine on Triton kernels and CUDA graphs, against the same model on the CPU."""

import pytest
import torch

import heedful
from heedful.model.paged.pool import page_bytes
from tests.live import wait_until
from tests.scripted import is_empty
from tests.tiny import TEXT, tiny_converted, tiny_lm

pytestmark = pytest.mark.gpu

OPTIONS = [{}, {"temperature": 0.9, "repetition_penalty": 1.3}, {"top_p": 0.8, "attention": 3}, {"typical_p": 0.7}]


def logprobs_of(model, result):
    ids = torch.tensor([result.prompt_ids + result.token_ids], device=model.device)
    with torch.inference_mode():
        logits = model.logits(model.features(ids[:, :-1])[0, -len(result.token_ids) :])
    return logits.float().log_softmax(-1).gather(1, ids[0, -len(logits) :, None])[:, 0].cpu()


def test_a_mixed_batch_with_preemption_writes_what_the_cpu_writes():
    def run(model, **limits):
        with heedful.Engine(model, max_context=1024, **limits) as engine:
            jobs = [
                engine.submit(
                    " ".join(TEXT * (1 + n % 5)), seed=n, max_new_tokens=200, ignore_eos=True, **OPTIONS[n % 4]
                )
                for n in range(12)
            ]
            results = [job.result() for job in jobs]
            wait_until(lambda: is_empty(engine))
            return results, engine.stats.preemptions

    shape = "softmax", "selective", "dilution"
    model, on_cpu = tiny_lm(*shape, positions="rope", kv_heads=2).cuda(), tiny_lm(*shape, positions="rope", kv_heads=2)
    (found, preemptions), (expected, _) = run(model, cache_gib=36 * page_bytes(model) / 2**30), run(on_cpu)
    assert preemptions
    assert sum(a.token_ids == b.token_ids for a, b in zip(found, expected, strict=True)) >= 11  # one may meet a tie
    for result in found:
        assert [token.logprob for token in result.tokens] == pytest.approx(
            logprobs_of(on_cpu, result).tolist(), abs=1e-2
        )
    gaze, true_gaze = found[2].tokens[0].attention, expected[2].tokens[0].attention
    assert gaze.positions == true_gaze.positions and gaze.weights == pytest.approx(true_gaze.weights, abs=1e-3)


@pytest.mark.parametrize("name", ["selective", "dilution"])
def test_the_shipped_models_in_bfloat16_after_a_long_prompt(name):
    model = heedful.load(name, "cuda")
    with heedful.Engine(model, cache_gib=2) as engine:
        stories = engine.generate(["It was late, and"] * 40, max_new_tokens=1000, do_sample=True, ignore_eos=True)
        prompts = [" ".join(story.text for story in stories), "The letter said"]
        results = engine.generate(prompts, max_new_tokens=150, seed=1, temperature=0.8, ignore_eos=True)
    assert len(results[0].prompt_ids) > 36_000
    assert results[0].cache_kept < 0.2 if name == "selective" else results[0].cache_kept == 1
    for result in results:
        found = torch.tensor([token.logprob for token in result.tokens])
        assert (found - logprobs_of(model, result)).abs().mean() < 0.05


@pytest.mark.parametrize(
    ("operators", "shape"), [(["softmax"], {"key_shift": False}), (["softmax", "selective", "dilution"], {})]
)
def test_graphs_long_chunks_and_reused_prefixes_score_as_the_cpu_does(operators, shape):
    model, on_cpu = (tiny_lm(*operators, positions="rope", kv_heads=2, **shape) for _ in range(2))
    text = torch.randint(3, 300, (3000,)).tolist()
    with heedful.Engine(model.cuda(), max_context=4096, cache_gib=0.1) as engine:
        prompts = [text[:700], text + [5] * 30, text + [6] * 20]
        results = [engine.generate([prompt], max_new_tokens=20, ignore_eos=True)[0] for prompt in prompts]
        results += engine.generate([text[:200]], max_new_tokens=2, decoder_input_details=True, ignore_eos=True)
        assert is_empty(engine)
    assert results[2].cached_tokens > 2800
    for result in results:
        found = [token.logprob for token in result.tokens]
        assert found == pytest.approx(logprobs_of(on_cpu, result).tolist(), abs=1e-2)
    expected = on_cpu(torch.tensor([text[:199]]))[0].log_softmax(1)[range(199), text[1:200]]
    assert results[3].prompt_logprobs == pytest.approx(expected.tolist(), abs=1e-2)


@pytest.mark.parametrize(("dtype", "bar"), [(torch.float32, 2e-3), (torch.bfloat16, 0.15)], ids=str)
def test_a_converted_model_in_a_wide_batch_writes_as_the_cpu_would(dtype, bar):
    """A key whose F is a rounding away from the cut-off may go either way, so the bar is for the mean."""
    model, on_cpu = tiny_converted(size=16).to("cuda", dtype), tiny_converted(size=16).to(dtype).float()
    text = torch.randint(3, 300, (3000,), generator=torch.Generator().manual_seed(0)).tolist()
    asks = {"max_new_tokens": 140, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    with heedful.Engine(model, max_context=4096, cache_gib=0.1) as engine:
        results = [engine.generate([text + [end] * 20], **asks, attention=3)[0] for end in (5, 6)]
        results += engine.generate([text[n : 2 * n + 1] for n in range(200)], **asks)[::40]
        assert is_empty(engine)
    assert results[1].cached_tokens > 2800 and results[1].cache_kept < 0.5
    assert 0 < sum(results[0].tokens[-1].attention.weights) <= 1
    for result in results:
        found = torch.tensor([token.logprob for token in result.tokens])
        assert (found - logprobs_of(on_cpu, result)).abs().mean() < bar
