"""The scripted demonstrator. It knows where the cube is, and has an answer from any state of the arm."""

import numpy as np

from groot_thor_ros.core.types import Array
from groot_thor_ros.demo.task import CUBE

FPS, HORIZON = 20, 16
OPEN = 0.04
_SUBSTEP = 0.5 / FPS
"""Seconds. It equals the motors' lag, by which every command leads the path."""
_SPEED, _FINGER_SPEED, _SETTLING = 0.35, 0.11, 0.13
_TRAVEL_HEIGHT, _LIFT_HEIGHT = 0.12, 0.22

# With joints 3 and 5 at zero and the hand pointing down, the Panda is two links in a turning plane.
_SHOULDER, _HAND_OUT, _HAND_DOWN = 0.333, 0.088, 0.212
_UPPER, _UPPER_BEND = np.hypot(0.0825, 0.316), np.arctan2(0.0825, 0.316)
_FORE, _FORE_BEND = np.hypot(0.0825, 0.384), np.arctan2(0.0825, 0.384)


def grasp_point(arm: Array) -> Array:
    """[n, 3] between the fingertips, for joints [n, 7] near that plane."""
    upper, fore = arm[:, 1] + _UPPER_BEND, arm[:, 1] - arm[:, 3] - _FORE_BEND
    reach = _UPPER * np.sin(upper) + _FORE * np.sin(fore) + _HAND_OUT
    height = _SHOULDER + _UPPER * np.cos(upper) + _FORE * np.cos(fore) - _HAND_DOWN
    return np.column_stack([reach * np.cos(arm[:, 0]), reach * np.sin(arm[:, 0]), height])


def arm_at(point: Array) -> Array:
    """The inverse of `grasp_point`, with the fingers opening along y."""
    turn = np.arctan2(point[:, 1], point[:, 0])
    out, up = np.hypot(point[:, 0], point[:, 1]) - _HAND_OUT, point[:, 2] + _HAND_DOWN - _SHOULDER
    elbow = np.arccos(np.clip((out**2 + up**2 - _UPPER**2 - _FORE**2) / (2 * _UPPER * _FORE), -1, 1))
    upper = np.arctan2(out, up) - np.arctan2(_FORE * np.sin(elbow), _UPPER + _FORE * np.cos(elbow))
    shoulder, wrist, zero = upper - _UPPER_BEND, upper + elbow + _FORE_BEND, np.zeros_like(turn)
    return np.column_stack([turn, shoulder, zero, shoulder - wrist, zero, wrist, turn + np.pi / 4])


def plan(joints: Array, cube: Array, steps: int = HORIZON) -> Array:
    """Commands [n, steps, 8] that pick up the cube at [n, 3], from joints [n, 8]."""
    hand, finger = grasp_point(joints[:, :7]), joints[:, 7]
    askew, cube, commands = joints[:, :7] - arm_at(hand), cube.copy(), []
    for substep in range(2 * steps - 1):
        gap = cube - hand
        across, above = np.hypot(gap[:, 0], gap[:, 1]), -gap[:, 2]
        # Once the fingers have begun to close, only a clear miss opens them again.
        slack = np.where(finger < 0.034, 0.028, 0.014)
        missed = finger < CUBE / 2 - 0.005
        closing = (across < slack) & (above < slack) & ~missed
        grip = closing * np.clip((CUBE / 2 + 0.007 - finger) / 0.006, 0, 1)
        held = grip > 0
        # The way down is a funnel, and a low hand rises before it travels, so that the fingers clear every cube.
        height = np.clip(CUBE / 2 + 2 * (across - 0.012), np.where(finger < 0.03, 0.07, CUBE / 2), _TRAVEL_HEIGHT)
        gap[:, 2] = np.select([held, closing], [_LIFT_HEIGHT, CUBE / 2], height) - hand[:, 2]
        gap[:, :2] *= np.where(across < 0.04, 1, np.clip(hand[:, 2] / 0.04 - 0.7, 0.2, 1))[:, None]
        gap[held] *= np.outer(grip[held] ** 2, [0, 0, 1])
        move = gap * _SUBSTEP / np.maximum(np.linalg.norm(gap, axis=1, keepdims=True) / _SPEED, _SETTLING)
        hand, cube, askew = hand + move, cube + move * held[:, None], askew * (1 - _SUBSTEP / _SETTLING)
        narrower = np.maximum(finger - _FINGER_SPEED * _SUBSTEP, np.minimum(finger, CUBE / 2))
        finger = np.where(closing, narrower, np.minimum(finger + _FINGER_SPEED * _SUBSTEP, OPEN))
        if substep % 2 == 0:
            commands.append(np.column_stack([arm_at(hand) + askew, OPEN * ~closing]))
    return np.stack(commands, axis=1)
