"""`groot_thor demo`: the real node drives a simulated arm."""

import argparse
import signal
import sys
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from groot_thor_ros.cli.options import add_json_option, positive_int, print_json
from groot_thor_ros.core.errors import BackendError

UNTRAINED = "The weights are random, so the arm moves without purpose: this shows the plumbing, not a skill."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=positive_int, default=5, help="how long the arm moves (default: 5)")
    parser.add_argument("--seed", type=int, default=0, help="of the weights (default: 0)")
    parser.add_argument("--backend", choices=("torch", "cuda"), default="torch", help="(default: torch)")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("rclpy"):
        raise BackendError("the demo needs ROS 2: source its setup.bash, or pip install this package's `ros` extra")
    from groot_thor_ros.demo.scenario import random_policy_on_sketch_arm
    from groot_thor_ros.ros.demo import run_episode
    from groot_thor_ros.ros.process import NodeError

    def say(text: str) -> None:
        if not arguments.json:
            print(text, flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the node ends too.
    with tempfile.TemporaryDirectory(prefix="groot_thor_demo_") as folder:
        scenario = random_policy_on_sketch_arm(Path(folder), arguments.seed)
        say("Made a tiny checkpoint with GR00T N1.7's architecture and random weights.")
        try:
            episode = run_episode(scenario, Path(folder), arguments.seconds, arguments.backend, say)
        except NodeError as error:
            print(f"groot_thor demo: {error}", file=sys.stderr)
            if arguments.json:
                print_json({"ok": False, "fault": str(error)})
            return 1

    ok = all(episode.checks.values())
    if arguments.json:
        print_json({"ok": ok, "weights": "random", "instruction": scenario.instruction, **asdict(episode)})
    say(
        f"\n{episode.trajectories} trajectories at {episode.rate_hz:g} Hz; "
        f"inference took {episode.inference_ms:.1f} ms on the {episode.backend} back end."
    )
    say(f"Joints moved over: {', '.join(f'{joint} {span:.2f}' for joint, span in episode.travel.items())} rad.")
    for check, passed in episode.checks.items():
        say(f"  {'ok' if passed else 'FAILED':6}  {check.replace('_', ' ')}")
    say(f"The node stopped the arm: {episode.fault}" if episode.fault else UNTRAINED)
    return 0 if ok else 1
