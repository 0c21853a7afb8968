import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from heedful import InputError
from heedful.model.pooling import SCORES
from heedful.pooling import Attention, Combiner, masked_mean, masked_softmax

FORMULAS = {
    "independent": lambda s, h, c: s.out.weight[0] @ s.item(h).tanh(),
    "dot": lambda s, h, c: h @ c / math.sqrt(len(c)),
    "general": lambda s, h, c: c @ s.item.weight @ h / math.sqrt(len(c)),
    "additive": lambda s, h, c: s.out.weight[0] @ (s.item(h) + s.context.weight @ c).tanh(),
}
masks = st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=5).map(torch.tensor)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Fixed(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def forward(self, features):
        return self.weights


def selection(name):
    return nn.Sequential(nn.Linear(6, 1), nn.Softmax(1)) if name == "maskless" else Attention(name, 6)


@pytest.mark.parametrize("score", SCORES)
def test_weights_follow_the_formula_with_the_mean_of_the_real_items_as_context(score):
    attention, items = Attention(score, 4), torch.randn(1, 5, 4)
    real = items[0, :3]
    expected = torch.stack([FORMULAS[score](attention.score, item, real.mean(0)) for item in real]).softmax(0)
    weights = attention(items, torch.tensor([[True, True, True, False, False]]))
    torch.testing.assert_close(weights[0], torch.cat([expected, torch.zeros(2)]))


@pytest.mark.parametrize("score", SCORES)
def test_many_contexts_on_remembered_items_match_one_at_a_time(score):
    width = 4 if score == "dot" else 7
    attention, items, contexts = Attention(score, 4, width), torch.randn(3, 5, 4), torch.randn(3, 5, width)
    mask, rows = torch.arange(5) < torch.tensor([[5], [2], [1]]), torch.tensor([2, 0])
    memory = attention.remember(items, mask)
    sums, weights = attention.attend(memory, contexts)
    torch.testing.assert_close(sums, weights @ items)
    torch.testing.assert_close(attention.attend(memory.select(rows), contexts[rows]), (sums[rows], weights[rows]))
    for n in range(5):
        torch.testing.assert_close(attention.attend(memory, contexts[:, n]), (sums[:, n], weights[:, n]))
        torch.testing.assert_close(attention(items, mask, contexts[:, n]), weights[:, n])


@pytest.mark.parametrize("name", [*SCORES, "maskless"])
@given(mask=masks, filler=st.sampled_from([math.nan, math.inf, -1e30, 7.0]))
def test_padding_changes_no_result_and_no_gradient(name, mask, filler):
    torch.manual_seed(0)
    combiner = Combiner(nn.Linear(4, 6), selection(name))
    items = torch.randn(len(mask), 5, 4).masked_fill(~mask[..., None], filler).requires_grad_()
    pooled, weights = combiner.pool(items, mask)
    alone = torch.cat([combiner(row[real][None]) for row, real in zip(items, mask, strict=True)])
    assert (weights[~mask] == 0).all()
    torch.testing.assert_close(weights.sum(1), mask.any(1).float())
    torch.testing.assert_close(pooled, alone)
    inputs = [items, *combiner.parameters()]
    torch.testing.assert_close(torch.autograd.grad(pooled.sum(), inputs), torch.autograd.grad(alone.sum(), inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_row_of_padding_gives_zeros(dtype):
    values, mask = torch.full((2, 3), math.nan, dtype=dtype), torch.zeros(2, 3, dtype=torch.bool)
    assert masked_softmax(values, mask).tolist() == [[0, 0, 0]] * 2
    assert masked_mean(values[..., None], mask).tolist() == [[0]] * 2


def test_padding_takes_no_weight_from_the_lowest_scores():
    scores = torch.tensor([torch.finfo(torch.float16).min, 0], dtype=torch.float16)
    assert masked_softmax(scores, torch.tensor([True, False])).tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 3), (3, 3, 4), (3, 3, 3), (1, 1, 1), (4, 1, 4)])
def test_both_shapes_of_weights_give_the_weighted_sum(shape):
    features, weights = torch.randn(shape), torch.randn(shape[:2]).softmax(1)
    for given_weights in (weights, weights[..., None]):
        pooled = Combiner(nn.Identity(), Fixed(given_weights))(features)
        torch.testing.assert_close(pooled, torch.einsum("bt,btd->bd", weights, features))


@pytest.mark.parametrize("shape", [[3], [3, 2], [1, 3], [2, 1], [2, 1, 3], [2, 3, 4], [2, 3, 1, 1]])
def test_other_shapes_of_weights_are_named(shape):
    with pytest.raises(InputError) as error:
        Combiner(nn.Identity(), Fixed(torch.ones(shape)))(torch.ones(2, 3, 4))
    assert all(str(named) in str(error.value) for named in (shape, [2, 3, 4], [2, 3], [2, 3, 1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Attention("cosine", 4), "choose from independent, dot"),
        (lambda x: Attention("dot", 4, 5), "4 and 5"),
        (lambda x: Attention("dot", 5)(x), "should be [B, T, 5]"),
        (lambda x: Attention("dot", 4)(x, torch.ones(2, 3)), "torch.float32 [2, 3], and should be torch.bool"),
        (lambda x: Attention("dot", 4)(x, torch.ones(1, 3).bool()), "should be torch.bool [2, 3]"),
        (lambda x: Attention("dot", 4)(x, context=torch.ones(1, 4)), "should be [2, 4] or [2, Q, 4]"),
        (lambda x: Combiner(nn.Flatten(), Attention("dot", 4))(x), "took [2, 3, 4] to [2, 12]"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call(torch.ones(2, 3, 4))


def test_the_tutorial_runs_and_shows_what_it_says(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/pooling.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert [capsys.readouterr().out] == re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert (tmp_path / "pooling.png").read_bytes().startswith(b"\x89PNG")
    assert names["weights"][1, names["bags"][1, :3, 0].argmax()] > 0.5
    assert names["weights"][1, 3:].tolist() == [0, 0]


def test_padding_cannot_crowd_out_items_that_score_far_below_zero():
    selection = nn.Softmax(dim=1)
    items, mask = torch.tensor([[[math.nan], [-200.0], [-201.0]]]), torch.tensor([[False, True, True]])
    combiner = Combiner(nn.Identity(), selection)
    torch.testing.assert_close(combiner(items, mask), combiner(items[:, 1:]))
