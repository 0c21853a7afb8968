import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are imported

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # share the cores, also with the tests' subprocesses
    threads = max(1, (os.cpu_count() or 1) // int(workers))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download Hugging Face models")


def pytest_collection_modifyitems(config, items):
    missing = {
        "gpu": not torch.cuda.is_available() and "needs a CUDA device",
        "shared": not (SHARED / "data").is_dir() and "needs the data sets in ../shared",
        "hub": not config.getoption("--hub") and "needs --hub",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def shared_data():
    return SHARED / "data"


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test reads the user's options or writes to the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("HEEDFUL_")]:
            patch.delenv(name)
        patch.setenv("HEEDFUL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
