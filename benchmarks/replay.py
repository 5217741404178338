"""Speed and memory of `groot_thor replay` with inference left out: two 640x480 cameras, on one core.

Run from the repository's root: `python benchmarks/replay.py [speed|memory]`. It needs 5 GB in the temporary folder.
The baseline reads the same file with `rosbags` or `av` and decodes every frame, and does nothing else.
"""

import argparse
import os
import resource
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import av
import cv2
import numpy as np
from rosbags.highlevel import AnyReader

sys.path.append(str(Path(__file__).resolve().parents[1] / "test"))
from support.recordings import picture, write_bag, write_dataset, write_robot

from groot_thor_ros.cli import replay as command
from groot_thor_ros.control.images import decode_compressed, decode_image
from groot_thor_ros.core.checkpoint import open_checkpoint
from groot_thor_ros.core.policy import Policy
from groot_thor_ros.core.spec import read_spec
from groot_thor_ros.core.types import Actions, Array, Observation

SIZE = (640, 480)
BAGS: dict[str, dict[str, Any]] = {
    "MCAP, rgb8": {},
    "sqlite3, bgr8": {"storage": "sqlite3", "encoding": "bgr8"},
    "ROS 1, rgb8": {"storage": "ros1"},
    "MCAP in zstd chunks, rgb8": {"compression": "storage"},
    "MCAP, JPEG of quality 80": {"encoding": "jpeg", "quality": 80},
    "MCAP, JPEG of quality 95": {"encoding": "jpeg"},
}
DATASETS: dict[str, dict[str, Any]] = {
    "LeRobot v3, AV1": {"version": 3, "codec": "av1", "g": "2", "crf": "30"},
    "LeRobot v2, H.264": {"version": 2, "codec": "h264"},
}


class NoInference(Policy):
    """Always answers with the training data's mean."""

    def __init__(self, source: str, embodiment: str, **options: Any) -> None:
        backend: Any = SimpleNamespace(name="none", precision="none", capacity=64, close=lambda: None)
        super().__init__(read_spec(source, embodiment=embodiment), backend)
        actions, steps = self.embodiment.actions, self.embodiment.horizon
        self._answer = {name: np.tile(key.statistics.mean, (steps, 1)) for name, key in actions.items()}

    def act(self, observation: Observation, **options: Any) -> Actions:
        return self._answer


@cache
def scene() -> Array:
    """Detail at every scale and sensor noise, so that it compresses about as a photograph does."""
    random, size = np.random.default_rng(0), (SIZE[0] + 256, SIZE[1] + 2)
    layers = [
        cv2.resize(random.normal(0, 60 / n**0.6, (n, n, 3)), size, interpolation=cv2.INTER_CUBIC) for n in (4, 16, 64)
    ]
    return np.clip(128 + sum(layers) + random.normal(0, 2, (size[1], size[0], 1)), 0, 255).astype(np.uint8)


def draw(number: int, size: tuple[int, int], camera: int) -> Array:
    return np.ascontiguousarray(scene()[camera : camera + size[1], number % 256 : number % 256 + size[0]])


def replay(recording: Path, robot: Path, *more: str) -> float:
    """Returns the process's peak memory in MiB."""
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    job = command.prepare(parser.parse_args([str(recording), "--robot", str(robot), *more]))
    results, _ = job.run(NoInference)
    assert results.inferences and not results.faults
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def baseline(recording: Path) -> float:
    if videos := list(recording.glob("videos/**/*.mp4")):
        for path in videos:
            with av.open(path) as container:
                for frame in container.decode(video=0):
                    frame.to_ndarray(format="rgb24")
    else:
        with AnyReader([recording]) as reader:
            for connection, _, data in reader.messages():
                message = reader.deserialize(data, connection.msgtype)
                if connection.msgtype.endswith("Image"):
                    (decode_compressed if "Compressed" in connection.msgtype else decode_image)(message)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cpu_seconds(work: Callable[..., Any], *arguments: Any) -> float:
    """The least of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def alone(work: Callable[..., float], *arguments: Any) -> float:
    """In a new process, whose peak memory does not start at ours."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(work, *arguments).result()


def make_bag(folder: Path, seconds: float, options: dict[str, Any], **more: Any) -> tuple[Path, Path]:
    camera = ", type: compressed_image" * (options.get("encoding") == "jpeg")
    robot = write_robot(folder / "robot.yaml", folder.parent / "policy", size=SIZE, camera=camera)
    options = {"size": SIZE, "joint_hz": 500, "commands": True, "draw": draw} | options | more
    return write_bag(folder / f"run{'.bag' * (options.get('storage') == 'ros1')}", seconds=seconds, **options), robot


def speed(folder: Path, seconds: int) -> None:
    print("| Recording | MB/s recorded | Replay | With `--execution-horizon 8` | Baseline |\n|---|---|---|---|---|")
    for name, options in (BAGS | DATASETS).items():
        folder.mkdir()
        if name in BAGS:
            recording, robot = make_bag(folder, seconds, options)
        else:
            robot = write_robot(folder / "robot.yaml", folder.parent / "policy", size=SIZE)
            arm = open_checkpoint(folder.parent / "policy").embodiment("new_embodiment")
            recording = write_dataset(folder / "set", arm, lengths=[15 * seconds] * 2, size=SIZE, draw=draw, **options)
        size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6 / seconds
        runs = [
            (replay, recording, robot),
            (replay, recording, robot, "--execution-horizon", "8"),
            (baseline, recording),
        ]
        print(
            f"| {name} | {size:.1f} |",
            " | ".join(f"{seconds / cpu_seconds(*run):.0f}x" for run in runs),
            "|",
            flush=True,
        )
        shutil.rmtree(folder)


def memory(folder: Path) -> None:
    print("| Recording | Minutes | Replay, MiB | Baseline, MiB |\n|---|---|---|---|")
    # Plain pictures compress well. Ten minutes of raw ones would be 33 GB.
    pictures = cache(picture)
    plain = {"draw": lambda number, *more: pictures(number % 8, *more)}
    cases: dict[str, dict[str, Any]] = {
        "MCAP, JPEG": {"encoding": "jpeg"},
        "MCAP in zstd chunks, plain rgb8": plain | {"compression": "storage"},
        "sqlite3, plain JPEG": plain | {"encoding": "jpeg", "storage": "sqlite3"},
        "ROS 1, plain JPEG": plain | {"encoding": "jpeg", "storage": "ros1"},
    }
    for name, options in cases.items():
        for minutes in (1, 10):
            folder.mkdir()
            recording, robot = make_bag(folder, 60 * minutes, options)
            peaks = alone(replay, recording, robot), alone(baseline, recording)
            print(f"| {name} | {minutes} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["speed", "memory"], default="speed")
    parser.add_argument("--seconds", type=int, default=20, help="of each recording that is timed")
    arguments = parser.parse_args()
    alone(int)  # Starts the server of processes while this one is still small.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    cv2.setNumThreads(1)
    from groot_thor_ros.model.synthetic import write_metadata

    with TemporaryDirectory() as scratch:
        write_metadata(Path(scratch, "policy"), size="n1.7")
        if arguments.what == "speed":
            speed(Path(scratch, "case"), arguments.seconds)
        else:
            memory(Path(scratch, "case"))


if __name__ == "__main__":
    main()
