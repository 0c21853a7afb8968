"""Serve, train and inspect attention models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heedful.loading import load as load
    from heedful.model.errors import InputError as InputError
    from heedful.serve.engine.engine import Engine as Engine
    from heedful.serve.maps.api import attention_map as attention_map

__version__ = "0.4.0"

# Public names are imported on first use, because torch takes a second to load.
_HOMES = {
    "Engine": "heedful.serve.engine.engine",
    "InputError": "heedful.model.errors",
    "attention_map": "heedful.serve.maps.api",
    "load": "heedful.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'heedful' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
