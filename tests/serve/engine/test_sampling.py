import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from heedful.serve.engine.options import Options
from heedful.serve.engine.sampling import Level, Sampler, level_of, noise_key

LOGITS = np.random.default_rng(0).normal(size=12).astype(np.float32) * 2


def choices(count, logits=LOGITS, prompt=(), level=None, **fields):
    """One row's pairs of id and log probability, [steps, pairs, 2]."""
    options, logits = Options(**fields), torch.tensor(logits, dtype=torch.float32)[None]
    sampler, level = Sampler(2, logits.shape[1], [0], logits.device), level or level_of(options)
    sampler.begin(1, options, list(prompt or [0]), [])
    keys = torch.tensor([[noise_key(1, position)] for position in range(count)])
    return torch.cat([sampler.choose(logits, torch.tensor([1]), key, torch.tensor([0]), level)[1] for key in keys])


def draws(*args, **fields):
    return choices(*args, **fields)[:, 0, 0].long().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.8},
        {"typical_p": 0.5},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 8, "top_p": 0.9, "min_p": 0.3, "typical_p": 0.7},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(options):
    from transformers.generation import logits_process as known

    warpers = {
        "temperature": known.TemperatureLogitsWarper,
        "top_k": known.TopKLogitsWarper,
        "top_p": known.TopPLogitsWarper,
        "min_p": known.MinPLogitsWarper,
        "typical_p": known.TypicalLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, warper in warpers.items():
        scores = warper(options[name])(None, scores) if name in options else scores
    expected, found = scores[0].softmax(0).numpy(), np.bincount(draws(3000, **options), minlength=12) / 3000
    assert abs(found - expected).max() < 0.03 and not found[expected == 0].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0, "do_sample": True}, {"temperature": 1e-9}, {"temperature": 5e-324}, {"top_p": 1e-9}],
)
def test_extreme_values_match_greedy(options):
    assert set(draws(20, **options)) == {LOGITS.argmax()}


def test_a_huge_top_k_filters_nothing():
    assert set(draws(300, np.zeros(12), top_k=700_000)) == set(range(12))


def test_the_repetition_penalty_covers_the_prompt_and_the_output_and_both_signs():
    assert draws(3, np.array([4.0, 3.0, 2.5]), [0], repetition_penalty=2) == [1, 2, 0]
    assert draws(3, np.array([-2.0, -2.5, -3.0]), [0], repetition_penalty=2) == [1, 2, 0]


def test_the_frequency_penalty_counts_only_the_output():
    assert draws(4, np.array([2.5, 0.0]), [0] * 9, frequency_penalty=1) == [0, 0, 0, 1]


def test_the_presence_penalty_counts_a_written_token_once():
    assert draws(4, np.array([2.5, 2.0]), [0], presence_penalty=1) == [0, 1, 0, 0]


def test_a_bias_changes_the_choice_but_not_its_log_probability_or_the_rows_next_job():
    sampler, logits, row = Sampler(2, 3, [], torch.device("cpu")), torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([1])
    for options, expected in (Options(logit_bias={0: -100, 2: 1.5}), 2), (Options(), 0):
        sampler.begin(1, options, [0], [])
        chosen, logprob = sampler.choose(logits, row, row, row * 0, Level.PENALISE)[1][0, 0].tolist()
        assert (chosen, logprob) == (expected, logits.log_softmax(1)[0, expected].item())


def test_log_probabilities_are_the_models_own_and_finite():
    options = {"temperature": 0.1, "top_k": 2, "top_n_tokens": 20, "repetition_penalty": 3}
    (chosen, logprob), *top = choices(1, np.append(LOGITS, -np.inf), [1, 2], **options)[0].tolist()
    expected = torch.tensor(LOGITS).log_softmax(0)
    assert [other for other, _ in top] == [*expected.argsort(descending=True).tolist(), 12]
    assert logprob == dict(top)[chosen] == pytest.approx(expected[int(chosen)].item(), abs=1e-6)
    assert top[-1][1] == -9999


@pytest.mark.parametrize("options", [{}, {"temperature": 0, "typical_p": 0.1}, {"do_sample": True}, {"top_p": 0.7}])
def test_a_neighbour_that_needs_more_of_the_sampler_changes_nothing(options):
    assert draws(50, **options) == draws(50, level=Level.EVERYTHING, **options)


def test_draws_over_a_large_vocabulary_are_even_and_independent():
    found = np.array(draws(2000, np.zeros(4096), do_sample=True))
    pairs = np.bincount(found[:-1] // 1024 * 4 + found[1:] % 4, minlength=16)
    assert scipy.stats.chisquare(pairs).pvalue > 1e-3
    assert len(set(found)) == pytest.approx(4096 * (1 - np.exp(-2000 / 4096)), rel=0.03)


POSITIVE, SHARE = st.floats(0, exclude_min=True, allow_infinity=False), st.floats(0, 1, exclude_min=True)


@pytest.mark.filterwarnings("error")
@given(POSITIVE, POSITIVE, SHARE, SHARE, st.integers(1, 10**30))
def test_any_valid_options_give_a_token(temperature, penalty, top_p, typical_p, top_k):
    options = {"temperature": temperature, "repetition_penalty": penalty, "top_p": top_p, "typical_p": typical_p}
    assert set(draws(15, prompt=range(6), top_k=top_k, **options)) <= set(range(12))
