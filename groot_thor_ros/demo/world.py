"""What a simulator has to offer, and the stand-in for a trajectory controller that drives it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from groot_thor_ros.core.types import Array, Size


class World(Protocol):
    joints: tuple[str, ...]

    def positions(self) -> Array:
        """[joints], in radians."""

    def step(self, targets: Array, seconds: float) -> None:
        """Let that much time pass while the joints are driven toward `targets`."""

    def render(self, camera: str, size: Size) -> Array:
        """RGB uint8 [height, width, 3]."""


class Follower:
    """Like a joint trajectory controller: each trajectory replaces the last, and its end is held."""

    def __init__(self, positions: Array) -> None:
        self._times, self._points = np.zeros(1), positions[None].copy()

    def follow(self, now: float, times: Array, points: Array, columns: Sequence[int]) -> None:
        """`points` [n, columns] are due at `times` [n], on the clock of `now`. Other joints stay where they are."""
        ahead = times > now
        ahead[-1] = True
        start = self.at(now)
        self._times = np.concatenate([[now], np.maximum(times[ahead], now + 1e-6)])
        self._points = np.tile(start, (len(self._times), 1))
        self._points[1:, columns] = points[ahead]

    def at(self, now: float) -> Array:
        row, share = divmod(float(np.interp(now, self._times, np.arange(len(self._times)))), 1)
        span = self._points[int(row) : int(row) + 2]
        return span[0] + share * (span[-1] - span[0])
