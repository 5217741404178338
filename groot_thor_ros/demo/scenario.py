"""The demo's world, policy and instruction."""

import json
from dataclasses import dataclass
from pathlib import Path

from groot_thor_ros.demo.sketch import SketchArm
from groot_thor_ros.demo.world import World
from groot_thor_ros.model.synthetic import Robot, write_checkpoint


@dataclass(frozen=True)
class Scenario:
    world: World
    robot_file: Path
    """Has relative topics: cameras, one of joint states, and one joint trajectory output."""
    instruction: str


def random_policy_on_sketch_arm(folder: Path, seed: int) -> Scenario:
    """Writes a tiny checkpoint with random weights and its robot file into `folder`."""
    *arm, gripper = joints = SketchArm.joints
    keys = {"arm": ([-1.5] * len(arm), [1.5] * len(arm)), "gripper": ([0.0], [1.0])}
    embodiment = Robot(("front",), keys, keys, relative={"arm": 1.5}, horizon=40)
    write_checkpoint(folder / "checkpoint", robots={"new_embodiment": embodiment}, seed=seed)
    output = {"type": "joint_trajectory", "topic": "joint_trajectory", "mode": "absolute"}
    wiring = {
        "version": 1,
        "policy": "checkpoint",
        "dataset_fps": 30,
        "cameras": {"front": {"topic": "front/image_raw", "size": [320, 240]}},
        "state": {
            "arm": {"topic": "joint_states", "joints": arm},
            "gripper": {"topic": "joint_states", "joints": [gripper]},
        },
        "outputs": {"arm": {**output, "keys": list(keys), "joints": joints}},
        "limits": {
            joint: {"position": [0, 1] if joint == gripper else [-1.5, 1.5], "velocity": 1.5} for joint in joints
        },
    }
    (folder / "robot.yaml").write_text(json.dumps(wiring, indent=2))
    return Scenario(SketchArm(), folder / "robot.yaml", "pick up the red block")
