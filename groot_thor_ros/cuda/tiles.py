"""The ways to cut a product into programs that are worth timing on a given GPU."""

from itertools import product
from math import ceil
from typing import Any, NamedTuple

from groot_thor_ros.cuda.launcher import Gpu

TILES = 6


class Problem(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    item_bytes: int
    head: int
    """If not 0, a tile must be exactly this wide."""
    partial: bool
    """The result may be left as partial sums."""


class Tile(NamedTuple):
    rows: int
    width: int
    parts: int
    warps: int

    @property
    def block_n(self) -> int:
        return max(16, 1 << (self.width - 1).bit_length())


class Pipe(NamedTuple):
    """How operands reach shared memory."""

    line: int
    """Bytes of each row in one stage."""
    memory: int
    """KiB for all stages. Half a multiprocessor's or less lets the next kernel move in early."""
    bulk: bool
    """Through the tensor copy engine."""

    def depth(self, tile: Tile, problem: Problem) -> tuple[int, int]:
        """Inputs in one stage, and the number of stages."""
        line, rows = self.line, tile.rows + tile.block_n
        while line > 64 and 3 * line * rows > self.memory << 10:
            line //= 2
        return line // problem.item_bytes, max(2, min(10, (self.memory << 10) // (line * rows)))


def options(problem: Problem, gpu: Gpu) -> dict[str, list[Any]]:
    """For each decision its candidates, the likeliest first."""
    hopper = gpu.capability >= 90 and problem.inputs * problem.item_bytes % 16 == 0
    whole = (gpu.shared_bytes >> 10) - 3
    half = min(whole, 108)
    pipes = [Pipe(256, half, False), Pipe(128, half, False), Pipe(256, whole, False), Pipe(128, whole, False)]
    pipes += [Pipe(128, 72, False), Pipe(256, 160, False), Pipe(512, whole, False)]
    pipes += [pipe._replace(bulk=True) for pipe in pipes if hopper]
    if problem.rows > 64:
        pipes.sort(key=lambda pipe: pipe != Pipe(128, whole, hopper))
    return {
        "tile": sorted(_tiles(problem), key=lambda tile: _cost(tile, problem, gpu))[:TILES],
        "pipe": pipes,
        "prefetch": [1.0, 0.0, 0.5, 0.25] if hopper else [0.0],
        "evict": ["", "evict_first"],
    }


def _tiles(problem: Problem) -> list[Tile]:
    widths = [problem.head] if problem.head else [16, 32, 48, 64, 96, 128, 192, 256]
    splits = [parts for parts in (1, 2, 3, 4, 6, 8) if parts == 1 or problem.inputs >= 256 * parts]
    tiles = []
    for rows, width, parts in product((64, 128, 256), widths, splits if problem.partial else [1]):
        tile = Tile(rows, width, parts, 4)
        size = rows * tile.block_n
        if (rows == 64 or rows < 2 * problem.rows) and size <= 128 * 256:
            tiles += [tile._replace(warps=warps) for warps in (4, 8) if 1024 * (warps - 4) * 2 <= size <= 4096 * warps]
    return tiles


def _cost(tile: Tile, problem: Problem, gpu: Gpu) -> float:
    """Cycles on the busiest multiprocessor, roughly: only the ranking matters, and timing has the last word."""
    programs = ceil(problem.rows / tile.rows) * ceil(problem.outputs / tile.width) * tile.parts
    line = problem.inputs * problem.item_bytes / tile.parts
    rows = min(tile.rows, problem.rows)
    loading = (rows + tile.width) * line / 40
    multiplying = tile.rows * max(tile.block_n, 48) * line / 4096
    storing = rows * tile.width / 8
    adding = tile.parts * problem.rows * problem.outputs / gpu.processors / 12
    return ceil(programs / gpu.processors) * (max(loading, multiplying) + 0.3 * multiplying + storing) + adding
