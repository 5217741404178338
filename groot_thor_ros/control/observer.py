"""From messages to observations. Messages may come from rclpy or a bag: only their fields are read."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from groot_thor_ros.control.frames import Feed, Frame
from groot_thor_ros.control.problems import SECOND, Cause, Problem
from groot_thor_ros.control.readings import Readings
from groot_thor_ros.control.robot import Robot
from groot_thor_ros.control.tuning import Tuning
from groot_thor_ros.core.embodiment import Embodiment
from groot_thor_ros.core.types import Array, Observation


class _Row(NamedTuple):
    stamp: int
    values: Array


_Past = TypeVar("_Past", Frame, _Row)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The inputs at one moment, with the images still undecoded. Any thread may take it over."""

    stamp: int
    """When the state was measured: the time of a chunk's step 0."""
    frames: dict[str, list[Frame]]
    state: dict[str, Array]
    state_stamps: dict[str, int]

    @property
    def sources(self) -> list[tuple[str, int]]:
        """The key and stamp of each frame, oldest first, and then of each state."""
        frames = [(key, frame.stamp) for key, history in self.frames.items() for frame in history]
        return [*frames, *self.state_stamps.items()]

    @property
    def oldest(self) -> int:
        """The stamp of the input that is furthest behind."""
        return min(*(history[-1].stamp for history in self.frames.values()), *self.state_stamps.values())

    def observation(self, instruction: str) -> Observation:
        """Raises Problem for a frame that cannot be decoded or has the wrong shape."""
        images = {key: [frame.pixels for frame in history] for key, history in self.frames.items()}
        return Observation(images, self.state, instruction)


class Observer:
    def __init__(self, robot: Robot, embodiment: Embodiment, tuning: Tuning | None = None) -> None:
        self.tuning = tuning or Tuning()
        self.readings = Readings(robot, embodiment)
        self._robot, self._embodiment = robot, embodiment
        self.clear()

    @property
    def step(self) -> float:
        """Seconds between two of the data set's frames, at the present speed."""
        return 1 / (self._robot.dataset_fps * self.tuning.speed)

    def clear(self) -> None:
        self.readings.clear()
        self._rows: deque[_Row] = deque()
        self._feeds = [Feed(self._robot.cameras[key]) for key in self._embodiment.cameras]
        self._feeds_on: dict[str, list[Feed]] = {}
        for feed in self._feeds:
            self._feeds_on.setdefault(feed.camera.topic, []).append(feed)

    def receive(self, topic: str, message: Any, now: int) -> None:
        """`topic` is spelled as in the robot file. A message without a stamp counts from `now`."""
        header = getattr(message, "header", None)
        stamp = (header and header.stamp.sec * SECOND + header.stamp.nanosec) or now
        if topic in self._feeds_on:
            keep, gap = self._reach(self._embodiment.frame_offsets), round(self.tuning.camera_timeout * SECOND)
            for feed in self._feeds_on[topic]:
                feed.receive(message, stamp, now, self.readings.positions(), keep, gap)
            return
        self.readings.receive(topic, message, stamp, now)
        if len(self._embodiment.state_offsets) > 1:
            self._remember(now)

    def problem(self, now: int) -> Problem | None:
        """Why the inputs are not fit to act on, if they are not."""
        problem = self.readings.problem(now, self.tuning.state_timeout)
        for feed in self._feeds:
            problem = problem or feed.problem(now, self.tuning)
        return problem or self._unfilled()

    def warnings(self) -> list[str]:
        return [warning for feed in self._feeds if (warning := feed.warning(self.tuning))]

    def snapshot(self, now: int) -> Snapshot:
        """Call it only while there is no `problem`."""
        offsets = self._embodiment.state_offsets
        rows = [row.values for row in self._spaced(self._rows, offsets)] if len(offsets) > 1 else [self.readings.values]
        state = self.readings.state(np.array(rows))
        stamps = {key: self.readings.stamp_of(key) for key in self._embodiment.state}
        return Snapshot(
            stamp=min(max(stamps.values()), now),
            frames={feed.camera.key: self._spaced(feed.frames, self._embodiment.frame_offsets) for feed in self._feeds},
            state={key: state[key] for key in self._embodiment.state},
            state_stamps=stamps,
        )

    def _reach(self, offsets: tuple[int, ...]) -> int:
        return round((max(offsets) - min(offsets)) * self.step * SECOND)

    def _spaced(self, history: Sequence[_Past], offsets: tuple[int, ...]) -> list[_Past]:
        """The entries nearest to the data set's spacing, counted back from the newest."""
        wanted = [history[-1].stamp + round((offset - max(offsets)) * self.step * SECOND) for offset in offsets]
        return [min(reversed(history), key=lambda entry: abs(entry.stamp - stamp)) for stamp in wanted]

    def _remember(self, now: int) -> None:
        rows = self._rows
        if self.readings.problem(now, self.tuning.state_timeout):
            rows.clear()
            return
        stamp = int(self.readings.stamps.max())
        if rows and not 0 <= stamp - rows[-1].stamp <= self.tuning.state_timeout * SECOND:
            rows.clear()
        elif rows and stamp == rows[-1].stamp:
            rows.pop()
        rows.append(_Row(stamp, self.readings.values.copy()))
        while len(rows) > 1 and rows[1].stamp <= stamp - self._reach(self._embodiment.state_offsets):
            rows.popleft()

    def _unfilled(self) -> Problem | None:
        histories: list[tuple[str, Any, tuple[int, ...]]]
        histories = [(feed.name, feed.frames, self._embodiment.frame_offsets) for feed in self._feeds]
        for name, history, offsets in [*histories, ("the state", self._rows, self._embodiment.state_offsets)]:
            if len(offsets) > 1:
                has = (history[-1].stamp - history[0].stamp) / SECOND if history else 0
                if has < (needs := self._reach(offsets) / SECOND) - self.step / 2:
                    return Problem(Cause.HISTORY, f"{name} has {has:.2f} s of the {needs:.2f} s of history needed")
        return None
