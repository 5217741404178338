"""NVIDIA's GR00T vision-language-action models on a ROS 2 robot."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from groot_thor_ros.core.errors import BackendError, InputError
    from groot_thor_ros.core.types import Observation, Prefix
    from groot_thor_ros.load import load_policy

# The generated `action` and `msg` packages live in the install tree, which a source checkout would hide.
__path__ = extend_path(__path__, __name__)
__version__ = "0.3.2"
__all__ = ["BackendError", "InputError", "Observation", "Prefix", "load_policy"]

_HOMES = {
    "BackendError": "core.errors",
    "InputError": "core.errors",
    "Observation": "core.types",
    "Prefix": "core.types",
    "load_policy": "load",
}


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that `groot_thor --help` loads no numpy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
