"""Serve, train and inspect attention models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heedful.loading import load as load
    from heedful.model.errors import InputError as InputError

__version__ = "0.1.0"

# Public names are imported on first use, because torch takes a second to load.
_HOMES = {
    "InputError": "heedful.model.errors",
    "load": "heedful.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'heedful' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
