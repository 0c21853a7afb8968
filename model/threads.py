"""Keeping PyTorch's CPU threads quick when several Python threads compute in turn.

GNU OpenMP gives each calling thread a team of its own. Once all teams together outnumber the cores, idle ones
included, it puts workers to sleep between operations, and waking them doubles the time of a small model's step.
"""

import ctypes
import functools
import os
import sys

PAUSE_SOFT = 1


def release_team() -> None:
    """Call this where a thread stops computing for a while. Its next operation makes a new team."""
    if openmp := _gnu_openmp():
        openmp.omp_pause_resource_all(PAUSE_SOFT)


@functools.cache
def _gnu_openmp() -> ctypes.CDLL | None:
    """The one that PyTorch has loaded, if it uses it."""
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD) if sys.platform == "linux" else None
    except OSError:
        return None
    return openmp if hasattr(openmp, "omp_pause_resource_all") else None
