"""The stand-in for a joint trajectory controller."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from groot_thor_ros.core.types import Array


class Follower:
    """Each trajectory replaces the last, and its end is held."""

    def __init__(self, joints: Sequence[str], positions: Array) -> None:
        self._joints = list(joints)
        self._times, self._points = np.zeros(1), positions[None].copy()

    def receive(self, now: float, trajectory: Any) -> Array:
        """Follow a JointTrajectory, and return its positions [points, joints]. A stamp of zero means `now`."""

        def seconds(time: Any) -> float:
            return time.sec + time.nanosec / 1e9

        times = np.array([seconds(point.time_from_start) for point in trajectory.points])
        points = np.array([point.positions for point in trajectory.points])
        columns = [self._joints.index(joint) for joint in trajectory.joint_names]
        self.follow(now, (seconds(trajectory.header.stamp) or now) + times, points, columns)
        return points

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
