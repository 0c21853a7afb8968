"""The shipped language models give a fact back through /generate, in wordings that no evaluation or recipe has."""

import pytest
from fastapi.testclient import TestClient

import heedful
from heedful.serve.app import create_app

FACTS = {
    "Mrs. Pellowick kept her savings in a": " trumpet",
    "The ship that sailed from Orvendale was called the": " Golden Partridge",
    "Old Jaskin's favourite dish was": " boiled snow",
}
CHORES = " He lit the fire. He swept the floor. She shut the gate, and then it rained."


@pytest.mark.parametrize("name", ["selective", "dilution"])
def test_facts_come_back_from_the_start_of_a_monotonous_text(name):
    text = " ".join(f"{opening}{ending}." for opening, ending in FACTS.items()) + CHORES * 200
    with TestClient(create_app({name: heedful.load(name)}, cache_gib=0.25)) as client:
        for opening, ending in FACTS.items():
            body = {"inputs": f"{text} {opening}", "parameters": {"max_new_tokens": 8, "details": True}}
            answer = client.post("/generate", json=body).json()
            assert answer["generated_text"].startswith(ending)
            assert answer["details"]["input_length"] > 4000
