"""Line charts as the numbers of an SVG drawing, which the page's template lays out."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from groot_thor_ros.core.types import Array

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 56, 508, 8, 168
_GAP = 8
"""A line is broken where its points are this many times further apart than usual."""


class Chart(NamedTuple):
    title: str
    paths: dict[str, str]
    """By the name of the series."""
    across: list[tuple[float, str]]
    down: list[tuple[float, str]]
    """The ticks of each axis: place and label."""


def chart(title: str, series: Mapping[str, Array], from_zero: bool = False) -> Chart | None:
    """Each series is [points, 2]: seconds and a value, which may be NaN. None if there is nothing to draw."""
    known = {name: points[np.isfinite(points[:, 1])] for name, points in series.items() if len(points)}
    known = {name: points for name, points in known.items() if len(points)}
    if not known:
        return None
    together = np.vstack(list(known.values()))
    low, high = together.min(axis=0), together.max(axis=0)
    low[1] = 0 if from_zero else low[1]
    high = np.where(high - low > 1e-9 * np.abs(high), high, low + 1)
    margin = 0.05 * (high[1] - low[1])
    low[1], high[1] = low[1] - margin * (not from_zero), high[1] + margin
    corner, scale = np.array([LEFT, BOTTOM]), np.array([RIGHT - LEFT, TOP - BOTTOM]) / (high - low)

    def ticks(axis: int, unit: str) -> list[tuple[float, str]]:
        places = [(corner[axis] + (value - low[axis]) * scale[axis], value) for value in _round(low[axis], high[axis])]
        return [(round(float(place), 1), f"{value:.6g}{unit}") for place, value in places]

    paths = {name: _path(corner + (points - low) * scale) for name, points in known.items()}
    return Chart(title, paths, ticks(0, " s"), ticks(1, ""))


def _round(low: float, high: float) -> list[float]:
    """Three to six round values between the two."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 6)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _path(points: Array) -> str:
    steps = np.diff(points[:, 0], prepend=-np.inf)
    starts = (steps < 0) | (steps > _GAP * np.median(steps[1:] if len(steps) > 1 else 0))
    # The empty stroke after each start makes a lone point show as a dot.
    return "".join(
        f"M{x:.1f} {y:.1f}h0" if start else f"L{x:.1f} {y:.1f}" for (x, y), start in zip(points, starts, strict=True)
    )
