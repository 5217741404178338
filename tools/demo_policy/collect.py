"""Demonstrations in the simulator. The demonstrator is disturbed, so that they also show how to recover."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from demo_policy.expert import FPS, arm_at, grasp_point, plan
from groot_thor_ros.core.types import Array
from groot_thor_ros.demo.panda import STEP, Panda
from groot_thor_ros.demo.task import AREA, CAMERA, COLOURS, CUBE, SPACING, deal, named_colour, scatter

EPISODES, FRAMES = 100, 20
"""In one file, and kept of one episode."""
_TRAINING = 1
"""Joined to every seed, so that no scene of the demo is a scene of the training data."""
_PHYSICS_STEPS = round(1e9 / FPS / STEP)
_FINGER_STRIDE = 0.15 * STEP / 1e9


def collect(folder: Path, seed: int) -> None:
    """Writes the file of that number."""
    world, random, rows = Panda(), np.random.default_rng([seed, _TRAINING]), []
    for _ in range(EPISODES):
        moments = _demonstrate(world, random)
        for index in random.choice(len(moments), FRAMES, replace=len(moments) < FRAMES):
            joints, cubes, target = moments[index]
            joints, cubes = _shifted(joints, cubes, target, random)
            cubes = _rearranged(cubes, target, grasp_point(joints[None])[0], random)
            world.pose(joints, cubes)
            rows.append((world.render(CAMERA), joints, cubes[:, :3], target))
    world.close()
    frames, joints, cubes, targets = map(np.array, zip(*rows, strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / f"{seed:03}.npz", frames=frames, joints=joints, cubes=cubes, targets=targets)


def _demonstrate(world: Panda, random: np.random.Generator) -> list[tuple[Array, Array, int]]:
    scene = deal(random)
    if random.random() < 0.3:
        start = arm_at(random.uniform([0.35, -0.25, 0.08], [0.66, 0.25, 0.3], (1, 3)))[0]
        scene = replace(scene, joints=np.append(start + random.normal(0, 0.03, 7), random.choice([0.04, 0.04, 0.01])))
    world.reset(scene)
    clumsiness, target = random.choice([0.3, 1, 2]), COLOURS.index(named_colour(scene.instruction))
    command, moments = scene.joints, []
    for step in range(4 * FPS):
        joints, cubes = world.positions(), world.cubes()
        moments.append((joints, cubes, target))
        if cubes[target, 2] > 0.19:
            break
        if step % 10 == 0:
            misjudged = clumsiness * random.normal(0, 0.008, 3)
        if random.random() < 0.004:
            target = int(random.integers(len(COLOURS)))
        goal = plan(joints[None], cubes[None, target, :3] + misjudged, steps=2)[0].mean(axis=0)
        goal[:7] += clumsiness * random.normal(0, 0.004, 7)
        stride = (goal - command) / _PHYSICS_STEPS
        stride[7] = np.clip(stride[7], -_FINGER_STRIDE, _FINGER_STRIDE)
        for _ in range(_PHYSICS_STEPS):
            command = command + stride
            world.step(command)
    return moments


def _shifted(joints: Array, cubes: Array, target: int, random: np.random.Generator) -> tuple[Array, Array]:
    """The same moment a little way off along the table."""
    places = cubes[target, :2] + random.uniform(-0.04, 0.04, 2)
    shift, hand = np.clip(places, AREA[0] - 0.02, AREA[1] + 0.02) - cubes[target, :2], grasp_point(joints[None])
    turn = arm_at(hand + np.append(shift, 0)) - arm_at(hand)
    return joints + np.append(turn, 0), cubes + np.append(shift, np.zeros(5))


def _rearranged(cubes: Array, target: int, hand: Array, random: np.random.Generator) -> Array:
    """New places for the cubes that are out of play, so that every frame shows a new scene."""
    idle = [index != target and np.linalg.norm(cube[:3] - hand) > 0.05 for index, cube in enumerate(cubes)]
    taken = np.array([*cubes[np.logical_not(idle), :2], *[hand[:2]] * int(hand[2] < 0.06)])
    while True:
        places = scatter(random)[idle]
        if (np.linalg.norm(places[:, None, :2] - taken, axis=2) > 0.8 * SPACING).all():
            break
    moved = cubes.copy()
    for index, (x, y, yaw) in zip(np.flatnonzero(idle), places, strict=True):
        moved[index] = x, y, CUBE / 2, 0, 0, np.sin(yaw / 2), np.cos(yaw / 2)
    return moved
