"""A flat arm without physics: its joints lag behind their targets, and its camera sees a line drawing."""

import itertools
import math

import cv2
import numpy as np

from groot_thor_ros.core.types import Array, Size

_LINKS = np.array([0.3, 0.25, 0.15])
"""As shares of the picture's height."""
_LAG = 0.03
"""Seconds in which a joint closes 63% of the gap to its target."""


class SketchArm:
    joints: tuple[str, ...] = ("shoulder", "elbow", "wrist", "gripper")

    def __init__(self) -> None:
        self._positions = np.array([0.3, -0.6, -0.4, 0.5])
        self._random = np.random.default_rng(0)

    def positions(self) -> Array:
        return self._positions.copy()

    def step(self, targets: Array, seconds: float) -> None:
        self._positions += (targets - self._positions) * -math.expm1(-seconds / _LAG)

    def render(self, camera: str, size: Size) -> Array:
        # Grainy like a real camera's: the node takes a picture that never changes for a frozen one.
        image = self._random.integers(230, 238, (size.height, size.width, 3), np.uint8)
        unit, base = size.height, np.array([size.width / 2, size.height])

        def line(start: Array, end: Array, colour: tuple[int, int, int], width: float) -> None:
            ends = (np.rint(point).astype(int).tolist() for point in (start, end))
            cv2.line(image, next(ends), next(ends), colour, round(width * unit), cv2.LINE_AA)

        def along(angle: Array) -> Array:
            return unit * np.stack([np.sin(angle), -np.cos(angle)], axis=-1)

        block = base + unit * np.array([0.4, -0.05])
        line(block, block, (200, 40, 40), 0.1)
        angles = np.cumsum(self._positions[:3])
        points = base + np.cumsum([(0, 0), *(_LINKS[:, None] * along(angles))], axis=0)
        for start, end in itertools.pairwise(points):
            line(start, end, (60, 90, 160), 0.05)
        for side in (-0.6, 0.6):
            line(points[-1], points[-1] + 0.08 * along(angles[-1] + side * self._positions[3]), (40, 40, 40), 0.02)
        return image
