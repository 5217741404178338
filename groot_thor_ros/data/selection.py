"""Choosing episodes, and moments within them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from groot_thor_ros.core.errors import InputError

T = TypeVar("T")


def select_episodes(episodes: Mapping[int, T], wanted: Sequence[int] | None, where: Path) -> list[T]:
    if not episodes:
        raise InputError(f"{where} has no episodes")
    for index in wanted or ():
        if index not in episodes:
            raise InputError(f"{where} has no episode {index}: they run from {min(episodes)} to {max(episodes)}")
    return [episodes[index] for index in dict.fromkeys(wanted or episodes)]


def spread(lengths: Sequence[int], count: int) -> list[list[int]]:
    """For each episode, ascending steps: `count` in all, or every step where there are fewer.

    Episodes get equal shares, as far as they are long enough. The steps' phase moves from one episode
    to the next, so that one step from each still covers the beginning, middle and end of the task.
    """
    episodes = len(lengths)
    if count < episodes:
        chosen = {(2 * at + 1) * episodes // (2 * count) for at in range(count)}
        shares = [int(index in chosen and length > 0) for index, length in enumerate(lengths)]
    else:
        shares, left = [0] * episodes, count
        for done, index in enumerate(sorted(range(episodes), key=lengths.__getitem__)):
            shares[index] = min(lengths[index], left // (episodes - done))
            left -= shares[index]
    steps, phase = [], 0.5
    for length, share in zip(lengths, shares, strict=True):
        steps.append([int((at + phase) * length / share) for at in range(share)])
        phase = (phase + 0.618034 * bool(share)) % 1  # The golden ratio fills a range most evenly.
    return steps
