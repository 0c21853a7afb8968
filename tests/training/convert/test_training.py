import pytest
import torch
from torch.nn.functional import kl_div

import heedful
from heedful.model.lm_config import SelectorConfig
from heedful.training.convert import divergence, hardening, run, steering
from heedful.training.convert.student import learners
from heedful.training.convert.twins import with_selectors, without_selectors
from heedful.training.loop import Stepper
from heedful.training.team import Team
from tests.training.convert.conftest import QUICK


def recipe_for(original, book, *overrides, keep=0.3):
    preset = run.preset_for(original, keep, [*QUICK, "mix.chat=0", *overrides])
    return run.set_up(original, heedful.Engine, preset, [book], None)[0]


def test_the_divergence_in_chunks_is_the_definition(monkeypatch):
    monkeypatch.setitem(divergence.CHUNK, "cpu", 8 * 50)
    teacher, student, head = torch.randn(37, 12), torch.randn(37, 12, requires_grad=True), torch.randn(50, 12)
    truth = kl_div((student @ head.T).log_softmax(1), (teacher @ head.T).softmax(1), reduction="batchmean")
    found = divergence.divergence(teacher, student, head)
    torch.testing.assert_close(found, (truth, *torch.autograd.grad(truth, student)))


@pytest.mark.parametrize("needed", [1e-3, 0.05, 3.0])
def test_steering_finds_the_weight_however_far_off_it_starts(needed):
    wheel, share = steering.Steering(), torch.tensor(0.25)
    for step in range(800):  # a model that follows slowly, and holds 10% at the needed weight
        share = share * (0.1 * (needed / wheel.weight()) ** 0.5 / share) ** 0.03
        wheel.observe(share, steering.goal(0.1, step / 800))
    assert share.item() == pytest.approx(0.1, rel=0.02)


def test_twins_share_the_base_and_leave_it_alone(original, book):
    before, ids = {name: x.clone() for name, x in original.state_dict().items()}, torch.randint(300, (1, 200))
    recipe, logits = recipe_for(original, book), original(ids)
    Stepper(recipe, Team.find()).take(0)
    recipe.validate()
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)
    for model in (recipe.model, recipe.converted):
        assert set(model.parameters()) - set(model.selectors().parameters()) == set(original.parameters())
    assert not torch.allclose(recipe.converted(ids), logits, atol=0.01)
    assert torch.equal(without_selectors(recipe.converted)(ids), logits)


@torch.no_grad()
def test_a_plain_selector_votes_as_the_student_and_its_count_is_near(original, book):
    student, ids = recipe_for(original, book).model, torch.randint(300, (2, 256))
    plain = with_selectors(original, student.config.selector).place(original.device)
    hardening.load(plain, [learner.served() for learner in learners(student)], 1)
    caches = student.new_cache(256), plain.new_cache(256)
    student(ids, caches[0]), plain(ids, caches[1])
    for learner, ours, theirs in zip(learners(student), *(cache.layers for cache in caches), strict=True):
        torch.testing.assert_close(theirs.history, ours.history, rtol=0.1, atol=0.01)
        torch.testing.assert_close(learner.alive, (ours.history <= learner.lasts).float().mean(1), rtol=0, atol=0.05)


def test_recomputing_changes_no_gradient(original, book):
    found = []
    for recompute in ("true", "false"):
        stepper = Stepper(recipe_for(original, book, f"recompute={recompute}"), Team.find())
        found.append([stepper.take(0)["gradient norm"], *stepper.weights])
    assert found[0][0] > 0
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_lowers_the_divergence_at_the_share_asked_for(llama, book, device):
    recipe = recipe_for(heedful.load(llama, device), book, "schedule.steps=60", "schedule.warmup=5", "matrix_lr=0.02")
    stepper, before = Stepper(recipe, Team.find()), recipe.validate()
    for step in range(60):
        stepper.take(step)
    after = recipe.validate()
    assert after["valid loss"] < 0.95 * before["valid loss"]
    assert 0.28 < before["cache share"] <= 0.3 and 0.28 < after["cache share"] <= 0.3


@torch.no_grad()
@pytest.mark.parametrize(("life", "is_saved"), [(1000, True), (150, True), (50, False)])
def test_only_a_layer_that_nearly_keeps_the_facts_is_slowed(original, life, is_saved):
    model = with_selectors(original, SelectorConfig(size=1, hidden=1, cutoff=1.0)).place(original.device)
    for selector in model.selectors():  # every vote is 1 / life
        for weight in (selector.ballot.weight, selector.rate.weight):
            weight.zero_()
        selector.ballot.bias.fill_(life**-0.5), selector.rate.bias.fill_(9)
    ids, marks = torch.randint(300, (2, 256)), (torch.arange(256) == 9).expand(2, -1)
    hardening.load(model, hardening.reprieve(model, ids, marks, most=2.5), 1)
    model(ids, cache := model.new_cache(256))
    history = cache.layers[0].history[0, 9].item()
    assert (history <= 1) == is_saved
    assert history == pytest.approx(1 / hardening.MARGIN if life == 150 else 246 / life, rel=0.02)
