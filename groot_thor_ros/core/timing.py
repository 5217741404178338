"""Wall time of `policy.act`, measured as a robot would meet it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from groot_thor_ros.core.policy import BasePolicy
from groot_thor_ros.core.types import Size

_DISTINCT_OBSERVATIONS = 8


@dataclass(frozen=True)
class Latency:
    """Of a number of calls, in milliseconds: the median, the 90th and 99th percentiles, and the longest."""

    median: float
    p90: float
    p99: float
    worst: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        median, p90, p99, worst = (round(float(x) * 1e3, 3) for x in np.percentile(seconds, [50, 90, 99, 100]))
        return cls(median, p90, p99, worst, len(seconds))


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    """The wall time of `work(*arguments)`."""
    begin = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - begin


def measure_latency(
    policy: BasePolicy, sizes: Mapping[str, Size], calls: int, idle: float = 0.0, new_instructions: bool = False
) -> Latency:
    """From numpy images to decoded actions, with other images on every call and `idle` seconds before it."""
    observations = [policy.example(sizes, seed) for seed in range(min(calls + 1, _DISTINCT_OBSERVATIONS))]
    policy.act(observations[-1])
    seconds = []
    for call in range(calls):
        observation = observations[call % len(observations)]
        if new_instructions:
            observation = replace(observation, instruction=f"pick up cube {call}")
        if idle:
            time.sleep(idle)
        seconds.append(seconds_of(policy.act, observation))
    return Latency.of(seconds)
