import random

import pytest

from heedful.training.evals.texts import Texts
from tests.tiny import TEXT


def prose(sentences, seed=0):
    """The tiny tokenizer's words in a random order, so that no two stretches are alike."""
    words, rng = " ".join(TEXT).replace(".", "").replace("?", "").split(), random.Random(seed)
    return " ".join(" ".join(rng.choices(words, k=rng.randint(3, 9))) + "." for _ in range(sentences))


@pytest.fixture(scope="session")
def texts():
    return Texts([prose(400), prose(300, 1)])
