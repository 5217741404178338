"""The ways to cut a GEMM into tiles that are worth timing on a given GPU."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, NamedTuple

from groot_thor_ros.backends.gpu import Gpu
from groot_thor_ros.backends.triton.launcher import SearchSpace, early_launch_choices

TmaOperands = Literal["both", "weights", "neither"]

TIMED_TILES = 8
FEW_ROWS = 64
_WORTH_TUNING = 1 << 20
"""Weights. A smaller GEMM costs little more than its launch."""
_SPLIT_BYTES = 256
"""A split of K covers a multiple of so many bytes of each row of x."""
_STAGE_BYTES = 512
"""The longest pipeline stage takes so many bytes of each row of x."""
_REGISTERS = 65536
"""Of one multiprocessor."""
_RESERVED_SHARED_BYTES = 1536
"""What the driver and the pipeline's barriers take of shared memory, for each program."""
_LOOKAHEADS = [(0.0, 0.0), (0.0, 0.25), (0.0, 0.5), (0.0, 1.0), (0.25, 0.0), (0.5, 0.0), (1.0, 0.0)]
"""The shares of the next GEMM's weights that a kernel may ask for before its main loop, and after it."""

# (columns, warps) of the tiles that have won somewhere, by their rows.
_PLAIN_TILES = {
    64: [(16, 4), (32, 4), (48, 4), (64, 4), (128, 4), (256, 8)],
    128: [(64, 4), (96, 8), (128, 4), (128, 8), (256, 8)],
}
_SWAPPED_TILES = {
    16: [(64, 4), (128, 4)],
    32: [(64, 4), (128, 4)],
    48: [(48, 4), (64, 4), (128, 4), (128, 8)],
    64: [(64, 4), (128, 4), (128, 8), (256, 8)],
    80: [(64, 4), (128, 4), (128, 8)],
    96: [(64, 4), (128, 4), (128, 8)],
    128: [(64, 4), (128, 4), (128, 8)],
    160: [(64, 4), (96, 8)],
    192: [(64, 4), (96, 8)],
}


class GemmShape(NamedTuple):
    """All that the choice of a tile depends on."""

    rows: int
    outputs: int
    inputs: int
    input_bytes: int
    weight_bytes: float
    head: int
    """If not 0, a tile must be exactly this wide, because its epilogue works on a whole head."""
    epilogue: Literal["plain", "partial sums", "rope", "attention"]

    @property
    def int4(self) -> bool:
        return self.weight_bytes < 1


class Pipeline(NamedTuple):
    block_k: int
    """Inputs in one stage."""
    stages: int
    max_registers: int | None
    """For each thread."""


@dataclass(frozen=True)
class Tile:
    """One program's share of a GEMM, and how the program computes it."""

    rows: int
    width: int
    split_k: int
    warps: int
    swap: bool = False
    """The weights are the left operand of the matrix instruction. `rows` may then be a sum of two powers of two."""
    chunks: int = 1
    """For 4-bit weights in slabs: how many chunks of 256 inputs one pipeline stage takes."""

    @property
    def block_m(self) -> int:
        """The largest power of two within `rows`."""
        return 1 << (self.rows.bit_length() - 1)

    @property
    def block_n(self) -> int:
        """`width`, rounded up to a power of two that the matrix instruction takes."""
        return max(64 if self.swap else 16, 1 << (self.width - 1).bit_length())

    def programs(self, shape: GemmShape) -> int:
        return ceil(shape.rows / self.rows) * ceil(shape.outputs / self.width) * self.split_k

    def split_length(self, shape: GemmShape) -> int:
        """How many inputs one partial sum covers."""
        unit = _SPLIT_BYTES // shape.input_bytes
        return ceil(shape.inputs / (self.split_k * unit)) * unit

    def rounding(self, shape: GemmShape) -> object:
        """Two tiles give the same bits if this is the same. A sum over a head is ordered by the tile's threads."""
        return replace(self, chunks=1) if shape.head else self.split_k

    def resident(self, shape: GemmShape, gpu: Gpu) -> int:
        """How many programs fit on one multiprocessor at once, each with three short pipeline stages."""
        threads = 32 * self.warps
        block_k = 256 * self.chunks if shape.int4 else 128 // shape.input_bytes
        registers = self.rows * self.block_n // threads
        # 4-bit weights are held both packed and widened.
        registers += 32 + 3 * self.block_n * block_k // (8 * threads) if shape.int4 else 52
        if shape.epilogue == "attention":
            registers += 64
        shared = 3 * block_k * self._staged_bytes(shape, gpu) + self._reserved_bytes(shape)
        return max(1, min(_REGISTERS // (threads * registers), int(gpu.shared_bytes / shared), 4))

    def pipeline(self, memory: float, shape: GemmShape, gpu: Gpu) -> Pipeline:
        """The longest pipeline within a share `memory` of shared memory, or within an equal share for 0.

        What the share leaves lets further programs, or the next kernel, move in.
        """
        resident = min(self.resident(shape, gpu), ceil(self.programs(shape) / gpu.processors))
        memory = memory or 1 / resident
        room = (memory * gpu.shared_bytes - self._reserved_bytes(shape)) / self._staged_bytes(shape, gpu)
        length = self.split_length(shape)
        block_k = 256 * self.chunks
        if not shape.int4:
            # The first stage of weights arrives while the preceding kernel runs, so a long one pays. But without
            # asynchronous matrix instructions a stage passes through registers, where only a short one fits.
            block_k = (_STAGE_BYTES if gpu.has_async_mma else 128) // shape.input_bytes
            while block_k * shape.input_bytes > 64 and (3 * block_k > room or length % block_k):
                block_k //= 2
        stages = max(2, min(8, int(room / block_k), length // block_k + 1))
        registers = _REGISTERS // (32 * self.warps * min(resident, int(1.01 / memory))) // 8 * 8
        return Pipeline(block_k, stages, registers if registers < 256 else None)

    def spares_registers(self, shape: GemmShape, pipeline: Pipeline) -> bool:
        """Whether a table of the tile's size can be held in registers all through the main loop."""
        accumulators = self.rows * self.block_n / (32 * self.warps)
        return (4 if shape.int4 else 3) * accumulators <= (pipeline.max_registers or 255)

    def _reserved_bytes(self, shape: GemmShape) -> int:
        """The shared memory that is not the pipeline's. Attention holds up to 128 keys and values of 16 bits."""
        return _RESERVED_SHARED_BYTES + (2 * 128 * self.block_n * 2 if shape.epilogue == "attention" else 0)

    def _staged_bytes(self, shape: GemmShape, gpu: Gpu) -> float:
        """The shared memory that one input of a pipeline stage takes. Slabs of 4-bit weights pass it by."""
        weight_bytes = 0 if shape.int4 and takes_slabs(shape.head, gpu) else shape.weight_bytes
        return self.rows * shape.input_bytes + self.block_n * weight_bytes


def takes_slabs(head: int, gpu: Gpu) -> bool:
    """Whether a layer's 4-bit weights are to be packed in slabs. A tile must then be whole slabs."""
    return gpu.has_wgmma and head % 16 == 0


def best_guess(shape: GemmShape, gpu: Gpu) -> Tile:
    """The tile that the cost model ranks first."""
    return min(_tiles(shape, gpu), key=lambda tile: _cost(tile, shape, gpu))


def search_space(shape: GemmShape, gpu: Gpu, first: Tile) -> SearchSpace:
    """The settings to time. All of them round as the tile `first` does.

    `tma` says which operands the tensor memory accelerator loads; the threads load the others.
    `prefetch` is the share of its weights that a program asks for while the preceding kernel runs, and
    `lookahead` the shares of the next GEMM's that it asks for. That keeps slow memory busy while the
    small kernels between them run. `wait_in_loop` lets a program get further while the preceding kernel
    runs, but adds instructions to its loop. For 4-bit weights, that can cost more than it gains.
    """
    tiles = [tile for tile in _tiles(shape, gpu) if tile.rounding(shape) == first.rounding(shape)] or [first]
    tiles = sorted(tiles, key=lambda tile: _cost(tile, shape, gpu))[:TIMED_TILES]
    has_tma = gpu.has_tma and shape.inputs * shape.input_bytes % 16 == 0
    few_rows = shape.rows <= FEW_ROWS
    prefetch = [1.0, 0.5, 0.0] if few_rows and shape.int4 else [0.5, 0.25, 1.0] if few_rows else [0.25, 0.0, 0.5]
    space: SearchSpace = {
        "tile": [tile for tile in tiles if _cost(tile, shape, gpu) < 1.5 * _cost(tiles[0], shape, gpu)],
        "memory": [0, 0.25, 0.5, 0.74],
        "tma": _tma_choices(shape, gpu) if has_tma else ["neither"],
        "wait_in_loop": [True, False] if gpu.has_pdl and shape.int4 else [gpu.has_pdl],
        "prefetch": prefetch if has_tma else [0.0],
        "lookahead": _LOOKAHEADS if has_tma else _LOOKAHEADS[:1],
        "early_launch": early_launch_choices(shape.outputs * shape.inputs),
    }
    if shape.outputs * shape.inputs < _WORTH_TUNING:
        return {setting: values[:1] for setting, values in space.items()}
    return space


def _tma_choices(shape: GemmShape, gpu: Gpu) -> list[TmaOperands]:
    """With 4-bit weights in rows, x comes in up to four small blocks a stage, each of which costs TMA a barrier."""
    if shape.int4 and not takes_slabs(shape.head, gpu):
        return ["both", "weights", "neither"]
    return ["both", "neither"]


def _tiles(shape: GemmShape, gpu: Gpu) -> list[Tile]:
    splits = range(1, 9) if shape.epilogue == "partial sums" else [1]
    tiles = []
    for swap in [True] if shape.int4 else [False, True]:
        for rows, forms in (_SWAPPED_TILES if swap else _PLAIN_TILES).items():
            for width, warps in forms:
                tiles += [Tile(rows, width, split_k, warps, swap) for split_k in splits]
    if shape.head:
        block_n = Tile(64, shape.head, 1, 4, swap=True).block_n
        tiles = [Tile(tile.rows, shape.head, 1, tile.warps, tile.swap) for tile in tiles if tile.width == block_n]
    if shape.int4 and not gpu.has_wgmma:  # mma.sync needs x in registers too, so the largest tile would spill.
        tiles = [tile for tile in tiles if (tile.rows, tile.block_n, tile.warps) != (128, 128, 4)]
    if shape.epilogue == "attention":
        tiles = [tile for tile in tiles if tile.rows == tile.block_m <= FEW_ROWS]
    if shape.int4 and takes_slabs(shape.head, gpu) and shape.inputs % 512 == 0:
        narrow = [tile for tile in tiles if tile.block_n == 16 * tile.warps and tile.rows <= 96]
        tiles += [replace(tile, chunks=2) for tile in narrow if tile.split_length(shape) % 512 == 0]
    return [tile for tile in tiles if ceil(shape.inputs / tile.split_length(shape)) == tile.split_k]


def _cost(tile: Tile, shape: GemmShape, gpu: Gpu) -> float:
    """Roughly microseconds on the busiest multiprocessor, fitted to timings on an H100. Only the ranking is used."""
    length = tile.split_length(shape)
    loaded_bytes = (min(tile.rows, shape.rows) * shape.input_bytes + tile.width * shape.weight_bytes) * length
    rows = tile.rows
    if gpu.has_wgmma and rows != tile.block_m:
        rows = tile.block_m + 32  # For this instruction, a tail of 16 rows takes as long as one of 32.
    multiplying = rows * max(tile.block_n, 64) * length * shape.input_bytes / 12e6
    widening = (tile.block_n / 130e3 + tile.warps / 15e3 / tile.chunks) * length if shape.int4 else 0
    if tile.rows != tile.block_m:
        multiplying += length * shape.input_bytes / 12e3  # The tail is a matrix instruction of its own.
    storing = tile.rows * tile.block_n / 17e3
    short_stages = 0.15 if gpu.has_async_mma and length * shape.input_bytes % _STAGE_BYTES else 0
    one_program = loaded_bytes / 200e3 + multiplying + widening + storing + short_stages

    # The programs of one wave hide each other's waiting, but for a share of one program's time. It is larger
    # for integers, where Triton waits for the matrix instructions of each pipeline stage.
    waiting = 0.8 + 0.3 / tile.chunks if shape.int4 else 0.66
    programs = ceil(tile.programs(shape) / gpu.processors)
    waves = ceil(programs / tile.resident(shape, gpu))
    computing = programs * one_program + waves * (0.3 + waiting * one_program)
    sharing_l2 = tile.programs(shape) * loaded_bytes / 16e6
    adding_splits = tile.split_k * shape.rows * shape.outputs / gpu.processors / 4500
    return computing + sharing_l2 + adding_splits
