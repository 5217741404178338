"""Times the real node in its own process, fed over loopback DDS by two others. Prints JSON.

    python benchmarks/node.py                    three 640x480 cameras at 30 Hz, joint states at 500 Hz
    python benchmarks/node.py --dataset DIR      the video and joint states of a LeRobot episode
    python benchmarks/node.py --cycles 5         memory after each configure, run and cleanup

The baseline is `policy.act` alone, timed inside the node on the same calls: `added_ms` is the rest of the time
from a tick to its trajectory. All safety checks are on. Exit status 1 means that the node faulted or failed.
"""

import argparse
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np
from groot_thor_ros.msg import ActionChunk, PolicyStatus
from node_drivers import World, drive_joints, publish_cameras
from node_rig import Mannequin, Recording, write_random_checkpoint, write_robot_file
from rclpy.executors import SingleThreadedExecutor

from groot_thor_ros.cli.options import print_json
from groot_thor_ros.control.robot import Robot
from groot_thor_ros.control.robot_file import read_robot
from groot_thor_ros.control.tuning import NODE_NAME
from groot_thor_ros.core.checkpoint import open_checkpoint
from groot_thor_ros.core.files import read_json
from groot_thor_ros.core.timing import Latency
from groot_thor_ros.core.types import Size
from groot_thor_ros.data.metadata import read_metadata
from groot_thor_ros.ros.process import NodeError, NodeProcess, node_process, peer_node

SPAWN = multiprocessing.get_context("spawn")
CONFIGURE_TIMEOUT = 900


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.work or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        robot, world, camera_hz, joints_hz = prepare(arguments, folder)
        parameters = {
            "robot": str(robot.path),
            "backend": arguments.backend,
            "precision": arguments.precision,
            "rate_hz": arguments.rate,
        } | (read_json(arguments.params) if arguments.params else {})
        with node_process(folder, parameters) as node:
            cameras = SPAWN.Process(target=run_cameras, args=(node.peer.get_namespace(), robot, world, camera_hz))
            cameras.start()
            try:
                watch = Watch(node, world.instruction)
                drive_joints(node.peer, robot, world, joints_hz, lambda now, points: watch.arrivals.append(now))
                result = {
                    "cameras": [f"{size} at {camera_hz:g} Hz" for size in robot.sizes.values()],
                    "joints": f"{len(world.joints)} at {joints_hz:g} Hz",
                    **measure(watch, arguments.seconds, arguments.rate, arguments.cycles),
                }
            except NodeError as error:
                result = {"fault": str(error)}
            finally:
                cameras.terminate()
    print_json(result)
    return 1 if result["fault"] else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", type=Path, help="a LeRobot v2 data set")
    parser.add_argument("--policy", type=Path, help="a checkpoint or a bundle (default: random weights)")
    parser.add_argument("--embodiment")
    parser.add_argument("--size", choices=("n1.7", "tiny"), default="n1.7", help="of the random weights")
    parser.add_argument("--work", type=Path, help="keeps checkpoint/, robot.yaml and node.log; reuses checkpoint/")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="")
    parser.add_argument("--params", type=Path, help="a JSON map of further node parameters")
    parser.add_argument("--rate", type=float, default=25.0, help="ticks a second")
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--cycles", type=int, default=1, help="those after the first run for a second each")
    return parser.parse_args()


def prepare(arguments: argparse.Namespace, folder: Path) -> tuple[Robot, Mannequin | Recording, float, float]:
    """The robot, its world, and the rates of its cameras and its joint states."""
    dataset = read_metadata(arguments.dataset) if arguments.dataset else None
    policy = arguments.policy or folder / "checkpoint"
    if not arguments.policy and not policy.exists():
        # In a process of its own, which takes its share of the GPU with it.
        writer = SPAWN.Process(target=write_random_checkpoint, args=(policy, arguments.size, dataset))
        writer.start()
        writer.join()
    embodiment = open_checkpoint(policy).embodiment(arguments.embodiment)
    sizes = {key: dataset.camera(key).size if dataset else Size(640, 480) for key in embodiment.cameras}
    write_robot_file(folder / "robot.yaml", policy, embodiment, sizes, dataset.fps if dataset else 30)
    robot = read_robot(folder / "robot.yaml")
    if dataset:
        return robot, Recording(embodiment, dataset.folder), dataset.fps, dataset.fps
    return robot, Mannequin(embodiment), 30, 500


def run_cameras(namespace: str, robot: Robot, world: World, rate_hz: float) -> None:
    with peer_node("cameras", namespace) as node:
        publish_cameras(node, robot, world, rate_hz)
        executor = SingleThreadedExecutor(context=node.context)
        executor.add_node(node)
        executor.spin()


class Watch:
    """All that the node publishes during a run."""

    def __init__(self, node: NodeProcess, instruction: str) -> None:
        self.node, self._instruction = node, instruction
        self.arrivals: list[float] = []
        self.chunks: list[ActionChunk] = []
        self.statuses: list[PolicyStatus] = []
        node.peer.create_subscription(ActionChunk, f"{NODE_NAME}/action_chunk", self.chunks.append, 1000)
        node.peer.create_subscription(PolicyStatus, f"{NODE_NAME}/status", self.statuses.append, 1000)

    @property
    def fault(self) -> str | None:
        status = self.node.status
        return f"{status['cause']}: {status['message']}" if status["state"] == "fault" else None

    def run(self, seconds: float) -> None:
        """From the first chunk on. Leaves the node active."""
        self.node.change_state("activate")
        self.chunks.clear()
        self.node.instruct(self._instruction)
        self.node.wait_for("the first chunk", lambda: self.chunks or self.fault)
        for seen in (self.arrivals, self.chunks, self.statuses):
            seen.clear()
        self.node.spin(seconds, until=lambda: self.fault)


def measure(watch: Watch, seconds: float, rate_hz: float, cycles: int) -> dict:
    node, result, memories = watch.node, {}, []
    for cycle in range(cycles):
        begin = time.monotonic()
        node.change_state("configure", CONFIGURE_TIMEOUT)
        configure_s, configured = round(time.monotonic() - begin, 1), memory(node)
        watch.run(1 if cycle else seconds)
        result = {**(result or summary(watch, rate_hz)), "fault": result.get("fault") or watch.fault}
        ran = memory(node)
        node.change_state("deactivate")
        node.change_state("cleanup")
        stages = {"configured": configured, "ran": ran, "cleaned up": memory(node)}
        memories.append(f"configure {configure_s} s; " + "; ".join(f"{when}: {used}" for when, used in stages.items()))
    return {**result, "cycles": memories}


def summary(watch: Watch, rate_hz: float) -> dict:
    chunks, statuses, arrivals = watch.chunks, watch.statuses, watch.arrivals
    if min(len(chunks), len(statuses), len(arrivals)) < 2:
        return {}

    def seconds(stamp) -> float:
        return stamp.sec + stamp.nanosec / 1e9

    def spread(values: list[float] | np.ndarray) -> str:
        figures = asdict(Latency.of(values))
        return ", ".join(f"{name} {figures[name]:.2f}" for name in ("median", "p90", "p99", "worst"))

    def share_on_time(periods: np.ndarray) -> float:
        return round(float(np.mean(np.abs(periods - 1 / rate_hz) <= 0.002)), 4)

    ticks = np.array([seconds(chunk.tick) for chunk in chunks])
    inference, total = np.array([[chunk.inference_ms, chunk.total_ms] for chunk in chunks]).T / 1e3
    oldest = np.array([min(map(seconds, chunk.source_stamps)) for chunk in chunks])
    first, last, duration = statuses[0], statuses[-1], ticks[-1] - ticks[0]
    return {
        "backend": f"{last.backend} {last.precision}, chunking {last.chunking}",
        "seconds": round(duration, 1),
        "rate_hz": round((len(ticks) - 1) / duration, 2),
        "chunks": len(chunks),
        "trajectories_received": len(arrivals),
        "missed_ticks": round(duration * rate_hz) + 1 - len(ticks),
        "of_which_backend_busy": last.skipped_ticks - first.skipped_ticks,
        "chunks_not_received": sum(b.sequence - a.sequence - 1 for a, b in pairwise(chunks)),
        "limited_commands": last.limited_commands - first.limited_commands,
        "inference_ms": spread(inference),
        "tick_to_trajectory_ms": spread(total),
        "added_ms": spread(total - inference),
        "oldest_input_age_ms": spread(ticks + total - oldest),
        "tick_period_ms": spread(np.diff(ticks)),
        "tick_periods_within_2_ms": share_on_time(np.diff(ticks)),
        "trajectory_period_ms": spread(np.diff(arrivals)),
        "trajectory_periods_within_2_ms": share_on_time(np.diff(arrivals)),
    }


def memory(node: NodeProcess) -> str:
    """The node's resident memory, and all that is in use on the first GPU."""
    resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]
    used = f"host {int(resident) / 1024:.1f} MiB"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader"]
        used += f", GPU {subprocess.run(query, capture_output=True, text=True).stdout.strip()}"
    return used


if __name__ == "__main__":
    sys.exit(main())
