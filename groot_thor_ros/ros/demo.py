"""One episode of the demo: the real node, a simulated world, an instruction and a stop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from groot_thor_ros.control.robot import Robot
from groot_thor_ros.control.robot_file import read_robot
from groot_thor_ros.core.types import Array
from groot_thor_ros.demo.scenario import Scenario
from groot_thor_ros.ros.process import node_process
from groot_thor_ros.ros.simulator import drive_joints, publish_cameras

CAMERA_HZ, JOINTS_HZ = 30, 100
SETTLING = 0.5
"""Seconds for which the arm is watched before the instruction, and twice after the stop."""
AT_REST = 0.005
"""Radians."""
# A busy laptop stalls for longer than a robot's computer may.
_TIMEOUTS = {"state_timeout": 1.0, "camera_timeout": 1.0, "inference_timeout": 2.0}


@dataclass(frozen=True)
class Episode:
    checks: dict[str, bool]
    fault: str | None
    backend: str
    trajectories: int
    rate_hz: float
    inference_ms: float
    travel: dict[str, float]
    """For each joint, the width in radians of the range that it moved over."""


def run_episode(scenario: Scenario, folder: Path, seconds: float, backend: str, say: Callable[[str], None]) -> Episode:
    """Raises NodeError if the node does not come up."""
    robot, world = read_robot(scenario.robot_file), scenario.world
    arrivals: list[float] = []
    commands: list[Array] = []
    path = [world.positions()]

    def record(now: float, points: Array) -> None:
        arrivals.append(now)
        commands.append(points)
        path.append(world.positions())

    parameters = {"robot": str(scenario.robot_file), "backend": backend, **_TIMEOUTS}
    # A tiny network gains nothing from threads, and the simulator needs a core.
    with node_process(folder, parameters, {"OMP_NUM_THREADS": "1"}) as node:
        say("Starting the policy node, and a simulated arm with a camera, on loopback DDS.")
        node.change_state("configure", timeout=600)
        publish_cameras(node.peer, robot, world, CAMERA_HZ)
        drive_joints(node.peer, robot, world, JOINTS_HZ, record)
        node.change_state("activate")
        node.spin(SETTLING)
        unasked = len(commands)

        say(f'Instruction: "{scenario.instruction}"')
        node.instruct(scenario.instruction)

        def has_faulted() -> bool:
            return node.status["state"] == "fault"

        node.wait_for("the first trajectory", lambda: len(commands) > unasked or has_faulted())
        node.spin(seconds, until=has_faulted)
        status, running = node.status, arrivals[unasked:]

        say("Empty instruction: stop.")
        node.instruct("")
        node.spin(SETTLING)
        stopped_at = world.positions()
        node.spin(SETTLING)
        drift = np.abs(world.positions() - stopped_at).max()
        inference_ms = float(node.status["inference_ms"])

    travel = np.ptp(path, axis=0)
    return Episode(
        checks={
            "silent_before_the_instruction": not unasked,
            "ran_without_a_fault": status["state"] != "fault",
            "arm_moved": bool(travel.max() > 10 * AT_REST),
            "commands_within_limits": all(_is_within_limits(robot, points) for points in commands),
            "arm_stopped_on_request": bool(drift < AT_REST),
            "node_ended_cleanly": node.process.returncode == 0,
        },
        fault=f"{status['cause']}: {status['message']}" if status["state"] == "fault" else None,
        backend=status["backend"],
        trajectories=len(running),
        rate_hz=round((len(running) - 1) / (running[-1] - running[0]), 1) if len(running) > 1 else 0.0,
        inference_ms=inference_ms,
        travel=dict(zip(world.joints, travel.round(3).tolist(), strict=True)),
    )


def _is_within_limits(robot: Robot, points: Array) -> bool:
    [output] = robot.outputs.values()
    low, high = np.array([robot.limits[joint].position for joint in output.joints]).T
    return bool(((low <= points) & (points <= high)).all())
