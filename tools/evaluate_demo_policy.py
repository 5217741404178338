"""Closed-loop success of the demo's policy by precision, denoising steps, chunking and delay. Prints Markdown."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from demo_policy.lockstep import Demonstrator, run_episode

from groot_thor_ros import load_policy
from groot_thor_ros.core.policy import Policy
from groot_thor_ros.core.spec import read_spec
from groot_thor_ros.core.types import Array, Request
from groot_thor_ros.demo.simulation import Simulation
from groot_thor_ros.demo.task import CHECKPOINT, interval
from groot_thor_ros.model.backend import EagerBackend
from groot_thor_ros.model.network import load_network
from groot_thor_ros.quant.apply import quantize
from groot_thor_ros.quant.calibration import calibrate
from groot_thor_ros.quant.recipe import load_recipe

DELAY_MS = 40
"""Where the delay is not what varies: one tick, about what a Thor takes."""
CALIBRATION_SEEDS = range(1_000_000, 1_000_008)
TABLES: dict[str, list[dict]] = {
    "precision": [{"precision": name} for name in ("demonstrator", "fp32", "bf16", "fp8", "int8", "nvfp4")],
    "steps": [{"steps": steps} for steps in (2, 4, 8)],
    "chunking": [
        {"chunking": mode, "delay_ms": ms} for mode in ("rtc", "blend", "replace") for ms in (0, 40, 125, 300)
    ],
}


class _Listening(EagerBackend):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.requests: list[Request] = []

    def run(self, request: Request) -> Array:
        self.requests.append(request)
        return super().run(request)


def load(checkpoint: Path, precision: str, steps: int | None, simulation: Simulation) -> Policy | Demonstrator:
    """A quantised policy is calibrated on episodes of the plain one, in scenes that are not evaluated."""
    if precision == "demonstrator":
        return Demonstrator(simulation)
    if precision in ("fp32", "bf16"):
        return load_policy(checkpoint, backend="torch", precision=precision, denoising_steps=steps)
    spec = read_spec(checkpoint, denoising_steps=steps)
    network = load_network(spec)
    plain = _Listening(spec, network)
    for seed in CALIBRATION_SEEDS:
        run_episode(simulation, Policy(spec, plain), seed, DELAY_MS)
    quantize(network, load_recipe(precision), calibrate(network, plain.requests[::4]))
    return Policy(spec, EagerBackend(spec, network, precision=precision))


def measure(
    checkpoint: Path, seeds: range, precision: str = "fp32", steps: int | None = None, **settings: object
) -> str:
    simulation = Simulation()
    policy = load(checkpoint, precision, steps, simulation)
    episodes = [run_episode(simulation, policy, seed, **{"delay_ms": DELAY_MS, **settings}) for seed in seeds]
    simulation.world.close()
    seconds = [each.result.seconds for each in episodes if each.result.success]
    low, high = interval(len(seconds), len(seeds))
    cells = (
        f"{len(seconds) / len(seeds):.0%} ({100 * low:.0f}-{100 * high:.0f})",
        _mean(seconds, ".2f"),
        _mean([each.jerk for each in episodes], ".0f"),
        ", ".join(sorted({each.result.fault for each in episodes if each.result.fault})),
    )
    return " | ".join(cells)


def _mean(values: list[float], style: str) -> str:
    """With half the width of its 95% interval."""
    if len(values) < 2:
        return ""
    return f"{np.mean(values):{style}} ± {1.96 * np.std(values, ddof=1) / len(values) ** 0.5:{style}}"


def table(checkpoint: Path, seeds: range, rows: list[dict]) -> Iterator[str]:
    yield "| Setting | Success | Seconds to lift | Jerk, rad/s³ | Faults |\n|---|---:|---:|---:|---|"
    for row in rows:
        yield f"| {', '.join(f'{name} {x}' for name, x in row.items())} | {measure(checkpoint, seeds, **row)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="+",
        help=f"{', '.join(TABLES)}, or one row as JSON: precision, steps, delay_ms, and parameters of the node",
    )
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--checkpoint", type=Path, default=CHECKPOINT)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for given in arguments.rows for row in TABLES.get(given) or [json.loads(given)]]
    for line in table(arguments.checkpoint, range(arguments.seed, arguments.seed + arguments.episodes), rows):
        print(line, flush=True)


if __name__ == "__main__":
    main()
