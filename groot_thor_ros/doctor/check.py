"""One line of the doctor's report."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Literal

from groot_thor_ros.core.errors import BackendError, InputError

Level = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Check:
    name: str
    level: Level
    """`fail` is what would keep the node from running the robot."""
    message: str


def attempt(name: str, work: Callable[[], str], otherwise: Level = "fail") -> Check:
    """`work` says what it found, or raises as it would in the node."""
    try:
        return Check(name, "ok", work())
    except (InputError, BackendError) as error:
        return Check(name, otherwise, str(error))


def library(name: str, remedy: str) -> ModuleType:
    """A library that is found may still not load, as one built for another Python or another numpy."""
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        raise BackendError(f"{name} cannot be imported ({str(error).strip().splitlines()[0]}): {remedy}") from None


def require_ros(otherwise: str = "") -> None:
    library("rclpy", f"source ROS 2's setup.bash, and use its Python, which is 3.12 for Jazzy{otherwise}")
