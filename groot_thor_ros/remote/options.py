"""What `act` takes besides the observation, as the `options` of get_action. NVIDIA's server ignores them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.files import Fields
from groot_thor_ros.core.types import Array, Prefix
from groot_thor_ros.remote.layout import check_array, sample


def write_options(noise: Array | None, seed: int | None, prefix: Prefix | None) -> dict[str, Any]:
    """For a batch of one."""
    if seed is not None and not 0 <= seed < 1 << 64:
        raise InputError(f"the seed must not be negative, and must fit 64 bits, but is {seed}")
    options: dict[str, Any] = {}
    if seed is not None:
        options["seed"] = int(seed)
    if noise is not None:
        options["noise"] = np.asarray(noise, np.float32)[None]
    if prefix is not None:
        actions = {key: np.atleast_2d(np.asarray(rows, np.float64))[None] for key, rows in prefix.actions.items()}
        options["prefix"] = {"actions": actions, "frozen": int(prefix.frozen), "ramp_rate": float(prefix.ramp_rate)}
    return options


def read_options(given: Mapping[str, Any], samples: int) -> list[dict[str, Any]]:
    """The keyword arguments of `act` for each sample. Other options are ignored."""
    options, calls = Fields(given, "options"), list[dict[str, Any]]({} for _ in range(samples))
    if "seed" in options:
        for row, call in enumerate(calls):
            call["seed"] = options.integer("seed", least=0) + row
    if "noise" in options:
        noises = check_array("options: noise", given["noise"], np.floating, (samples, "N", "A"))
        for noise, call in zip(noises, calls, strict=True):
            call["noise"] = noise
    if "prefix" in options:
        prefix = options.section("prefix")
        frozen, ramp_rate = prefix.integer("frozen", least=0), prefix.number("ramp_rate", Prefix.ramp_rate)
        actions = {
            key: check_array(f"{prefix.where}: action '{key}'", rows, np.floating, (samples, "steps", "D"))
            for key, rows in prefix.section("actions").values.items()
        }
        for row, call in enumerate(calls):
            call["prefix"] = Prefix(sample(actions, row), frozen, ramp_rate)
    return calls
