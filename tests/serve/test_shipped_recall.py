"""The shipped language models give a fact back, in wordings that no evaluation or recipe has, but not a loop."""

import pytest
import torch
from fastapi.testclient import TestClient

import heedful
from heedful.serve.app import create_app

FACTS = {
    "Mrs. Pellowick kept her savings in a": " trumpet",
    "The ship that sailed from Orvendale was called the": " Golden Partridge",
    "Old Jaskin's favourite dish was": " boiled snow",
}
CHORES = " He lit the fire. He swept the floor. She shut the gate, and then it rained."


@pytest.fixture(scope="module")
def client():
    models = {name: heedful.load(name) for name in ("selective", "dilution")}
    with TestClient(create_app(models, cache_gib=0.5)) as client:
        yield client


@pytest.mark.parametrize("opening", FACTS)
@pytest.mark.parametrize("name", ["selective", "dilution"])
def test_facts_come_back_from_the_start_of_a_monotonous_text(request, client, name, opening):
    if (name, FACTS[opening]) == ("dilution", " trumpet"):
        request.applymarker(pytest.mark.xfail(reason="it cuts the word short, as its card warns", strict=True))
    text = " ".join(f"{start}{ending}." for start, ending in FACTS.items()) + CHORES * 200
    body = {"model": name, "inputs": f"{text} {opening}", "parameters": {"max_new_tokens": 8, "details": True}}
    answer = client.post("/generate", json=body).json()
    assert answer["generated_text"].startswith(FACTS[opening])
    assert answer["details"]["input_length"] > 4000


@pytest.mark.parametrize("name", ["selective", "dilution"])
def test_a_loop_is_more_likely_left_than_continued(name):
    model = heedful.load(name, device="cpu")
    ids, period = torch.tensor(model.encode("She went home" + ", and in the second place" * 12)), 6
    assert ids[-period:].equal(ids[-2 * period : -period])
    with torch.no_grad():
        logprobs = model(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None])
    assert logprobs[-period:].sum().exp() < 0.5
