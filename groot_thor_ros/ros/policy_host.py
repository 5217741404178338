"""The policy, and the one thread that touches it."""

from collections.abc import Callable, Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

from groot_thor_ros.control.parameters import Parameters
from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.policy import BasePolicy
from groot_thor_ros.core.types import Size
from groot_thor_ros.robot.wiring import Robot
from groot_thor_ros.ros.worker import Worker

CLOSE_WAIT = 5.0
"""Seconds for a back end to return, before it is given up as hung."""

Loader = Callable[..., BasePolicy]
"""Takes the arguments of `load_policy`."""


class PolicyHost:
    def __init__(self, interrupted: Callable[[], bool]) -> None:
        """While `interrupted` is true, nothing is waited for."""
        self.worker = Worker("groot_inference")
        self._interrupted = interrupted
        self._policy: BasePolicy | None = None

    @property
    def policy(self) -> BasePolicy:
        assert self._policy
        return self._policy

    def load(self, load: Loader, robot: Robot, parameters: Parameters) -> None:
        def work() -> None:
            self._policy = load(robot.policy, server=robot.server, **parameters.policy_options | robot.policy_options)

        self._await(work)

    def warm_up(self, sizes: Mapping[str, Size]) -> float:
        """Returns the seconds that an inference then takes."""
        warm_up = partial(self.policy.warm_up, sizes)
        self._await(warm_up)
        return min(self._await(warm_up) for _ in range(2))

    def abandon_call(self) -> None:
        """A wait for a server can be cut short, which frees the worker to connect again. A GPU call cannot."""
        if abandon := getattr(self._policy, "abandon", None):
            abandon()

    def close(self) -> bool:
        """Whether the back end let go. A hung one is closed if it ever returns."""
        self.abandon_call()
        closing = self.worker.submit(self._unload)
        if not self.worker.close(0.5 if self._interrupted() else CLOSE_WAIT):
            return False
        closing.result()
        return True

    def _unload(self) -> None:
        if self._policy:
            self._policy.close()

    def _await(self, work: Callable[[], Any]) -> Any:
        future = self.worker.submit(work)
        while not wait([future], 0.1).done:
            if self._interrupted():
                raise InputError("interrupted")
        return future.result()
