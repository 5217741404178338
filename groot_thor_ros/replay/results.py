"""All that a replay has measured."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from groot_thor_ros.core.types import Array, Observation
from groot_thor_ros.replay.joints import Joints
from groot_thor_ros.replay.statistics import Difference, Distribution, Errors, Moment, Peaks, Thinned

PLOTTED_EPISODES = 10
CURVE_POINTS = 1200
PICTURES = 6
CURVES = ("against", "recorded", "predicted")
COMPARISONS = {
    "against": "the other policy",
    "live_run": "the recorded run's chunks",
    "seed_spread": "another noise seed",
}
"""What a policy's chunks can be set against."""


@dataclass
class Episode:
    index: int
    source: str
    origin: int
    """Nanoseconds on the recording's clock from which its times count: its start, or its bag's."""
    errors: Errors
    plotted: bool
    inferences: int = 0
    instructions: list[str] = field(default_factory=list)
    curves: Thinned[tuple[float, Array]] = field(default_factory=lambda: Thinned(CURVE_POINTS))
    """Seconds, and the values of each of `CURVES`: [3, joints]."""
    drawn_until: int = -1
    peaks: dict[str, Peaks] = field(default_factory=dict)
    """Each inference's mean error, by what it was set against; and its latency."""

    def moment(self, stamp: int) -> Moment:
        return Moment(self.index, round(max(stamp - self.origin, 0) / 1e9, 3))

    def plot(self, name: str, time: float, value: float) -> None:
        if self.plotted:
            self.peaks.setdefault(name, Peaks(CURVE_POINTS // 2)).add(time, float(value))


@dataclass
class Fault:
    """One cause for which the node would have stopped."""

    first_at: Moment
    message: str
    count: int = 0


class Results:
    def __init__(self, joints: Joints, description: dict[str, Any]) -> None:
        """`description` says what was run, and starts the summary."""
        self.joints, self.description = joints, description
        self.episodes: list[Episode] = []
        self.errors = Errors(len(joints.names))
        self.differences: dict[str, Difference] = {}
        """By the keys of `COMPARISONS`."""
        self.recorded: dict[str, str] = {}
        """By output: what stands for the demonstrator's actions."""
        self.frames: Counter[str] = Counter()
        self.dropped_frames: Counter[str] = Counter()
        self.limited: Counter[str] = Counter()
        self.faults: dict[str, Fault] = {}
        self.notes: list[str] = []
        self.latency = Distribution(1)
        """Milliseconds. They stay out of the summary, which is the same in every run."""
        self.pictures: Thinned[tuple[Moment, Observation]] = Thinned(PICTURES)
        self.worst_picture: tuple[float, Moment, Observation] | None = None

    @property
    def inferences(self) -> int:
        return self.latency.count

    @property
    def gated(self) -> str | None:
        """The comparison that `--max-error` judges. None stands for the demonstrator."""
        return next((name for name in ("against", "live_run") if name in self.differences), None)

    def episode(self, index: int, source: str, origin: int) -> Episode:
        """The latest one if it has this index, else a new one."""
        if not self.episodes or self.episodes[-1].index != index:
            plotted = len(self.episodes) < PLOTTED_EPISODES
            self.episodes.append(Episode(index, source, origin, Errors(len(self.joints.names)), plotted))
        return self.episodes[-1]

    def note(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        names = list(enumerate(self.joints.names))
        compared = {name: self.differences[name] for name in COMPARISONS if name in self.differences}
        return {
            "version": 1,
            **self.description,
            "inferences": self.inferences,
            "recorded": self.recorded,
            **self.errors.summary(),
            **{name: difference.overall() for name, difference in compared.items()},
            "joints": {
                joint: self.errors.summary(at) | {name: each.of_joint(at) for name, each in compared.items()}
                for at, joint in names
            },
            "episodes": [
                {
                    "episode": episode.index,
                    "source": episode.source,
                    "instructions": episode.instructions,
                    "inferences": episode.inferences,
                    **episode.errors.summary(),
                    "dataset_units": self._in_dataset_units(episode.errors),
                    "joints": {joint: episode.errors.summary(at) for at, joint in names},
                }
                for episode in self.episodes
            ],
            "frames": dict(self.frames),
            "dropped_frames": dict(self.dropped_frames),
            "limited_commands": dict(sorted(self.limited.items())),
            "faults": {
                cause: {"count": fault.count, "first_at": fault.first_at._asdict(), "message": fault.message}
                for cause, fault in self.faults.items()
            },
            "notes": self.notes,
        }

    def _in_dataset_units(self, errors: Errors) -> dict[str, float | None]:
        scaled, scale = Errors(len(self.joints.names)), np.abs(self.joints.scale)
        scaled.count, scaled.absolute, scaled.squared = errors.count, errors.absolute * scale, errors.squared * scale**2
        return scaled.summary()
