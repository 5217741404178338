"""Capturing and timing CUDA graphs."""

from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

import torch


def capture(function: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """On the current stream, which must not be the default one. Other threads may go on using the GPU."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="relaxed")
    try:
        function()
    finally:
        graph.capture_end()
    return graph


def replay_seconds(graph: torch.cuda.CUDAGraph, repeats: int = 7) -> float:
    """The median GPU time of a replay."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return median(begin.elapsed_time(end) for begin, end in pairwise(marks)) / 1e3
