import subprocess
import sys

import pytest

from heedful.model.threads import _gnu_openmp


@pytest.mark.skipif(not _gnu_openmp(), reason="PyTorch does not use GNU OpenMP here")
def test_releasing_a_team_ends_its_threads_and_computing_goes_on():
    program = """
import psutil, torch
from heedful.model.threads import release_team
torch.set_num_threads(3)
torch.ones(2**20).sum()
before = psutil.Process().num_threads()
release_team()
while psutil.Process().num_threads() > before - 2:
    pass
assert torch.ones(2**20).sum() == 2**20
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
