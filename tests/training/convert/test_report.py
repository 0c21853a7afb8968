import pytest
import torch
from torch.nn.functional import cross_entropy

from heedful.kernels.softmax import causal_logits, mix_values
from heedful.training.convert.report import comparison, probes
from heedful.training.convert.report.baselines import SINKS, HeavyHitters, Window
from heedful.training.evals.reader import Reader
from heedful.training.evals.texts import Texts
from tests.chatting import chatting
from tests.tiny import tiny_lm
from tests.training.evals.conftest import prose


@pytest.fixture
def model():
    return tiny_lm("softmax", layers=1, heads=4, kv_heads=2, positions="rope", key_shift=False)


@torch.no_grad()
@pytest.mark.parametrize("rule", [Window, HeavyHitters])
def test_a_baseline_attends_as_its_definition_says(model, rule):
    ids, slots, seen = torch.randint(300, (2, 60)), 12, []
    model.features(ids, observer=seen.append)
    logits = causal_logits(seen[0].q, seen[0].k, model.config.head_dim**-0.5).unflatten(1, (2, 2))
    held, scores, weights = torch.ones(2, 2, 60, dtype=torch.bool), torch.zeros(2, 2, 60), []
    for i in range(60):
        weights.append(logits[..., i, :].masked_fill(~held[:, :, None], -torch.inf).softmax(-1))
        scores += weights[-1].sum(2)
        if i >= slots and rule is Window:
            held[..., i - slots + SINKS] = False
        elif i >= slots:
            older = scores.masked_fill(~held, torch.inf)[..., : i + 1 - slots // 2]
            held.scatter_(2, older.argmin(2, keepdim=True), False)
    wanted = mix_values(torch.stack(weights, 3).flatten(1, 2), seen[0].v)[:, :, -1]

    reader, seen = rule(model, slots=slots, chunk=1), []
    list(reader.read(ids[:, :-1], cache := reader.new_cache(60)))
    cache.evict()
    model.features(ids[:, -1:], cache, observer=seen.append)
    assert seen[0].k.shape[2] == slots + 1
    found = mix_values(causal_logits(seen[0].q, seen[0].k, model.config.head_dim**-0.5).softmax(-1), seen[0].v)
    torch.testing.assert_close(found[:, :, 0], wanted, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_gap_has_the_figures_of_the_scored_tokens(model):
    ids, scored, other = torch.randint(300, (3, 64)), torch.rand(3, 64) < 0.5, Window(model, slots=8, chunk=8)
    known = comparison.study(model, {"text": probes.Probe(ids, scored)})["text"]
    same, gap = comparison.gap(Reader(model), known), comparison.gap(other, known)
    assert (same.added, same.kl, same.agreement, same.share) == pytest.approx((0, 0, 1, 1), abs=1e-4)

    features = torch.cat(list(other.read(ids, other.new_cache(64))), 1)
    p, q = (logits[:, :-1][scored[:, 1:]].log_softmax(1) for logits in (model(ids), model.logits(features)))
    losses = [cross_entropy(x, ids[:, 1:][scored[:, 1:]]).item() for x in (p, q)]
    assert [gap.original, gap.original + gap.added] == pytest.approx(losses, abs=1e-4)
    assert gap.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), abs=1e-4) and gap.kl > 0.001
    assert gap.agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert gap.shares == pytest.approx({length: 8 / length for length in range(8, 65, 8)})


def test_probes_score_the_answers_and_the_copies(model, monkeypatch):
    monkeypatch.setattr(probes, "write_threads", lambda *_, **__: [[("Q" * 30, "It is 123456789 and 987654321.")]])
    found = probes.build(chatting(model), None, Texts([prose(400), prose(300, 1)]), 400, 4)
    ids, scored = found["chat"]
    answers = model.tokenizer.decode(ids[scored].tolist())
    assert "987654321" in answers and "Q" not in answers and "user" not in answers
    for ids, scored in zip(*found["far copy"], strict=True):
        assert scored.sum() == 100 - probes.CUE and ids[scored].numpy().tobytes() in ids[:201].numpy().tobytes()
