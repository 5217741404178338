"""One line of the doctor's report."""

from collections.abc import Callable
from dataclasses import dataclass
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
