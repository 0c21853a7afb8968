import pytest

import heedful
from tests.foreign import save_hugging_face
from tests.training.evals.conftest import prose

QUICK = ["schedule.steps=6", "batch_tokens=512", "conversations=4", "valid_windows=2", "facts_every=256"]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    save_hugging_face(folder := tmp_path_factory.mktemp("llama"), "llama")
    return folder


@pytest.fixture
def original(llama):
    return heedful.load(llama)


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "book.txt").write_text(prose(1500))
    return path
