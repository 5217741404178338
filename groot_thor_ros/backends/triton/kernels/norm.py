"""Residual add, norm, modulation and quantisation in one pass, with one program for each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from groot_thor_ros.backends.triton.kernels import ptx
from groot_thor_ros.backends.triton.kernels.store import Destination, load_channel_scale, store
from groot_thor_ros.backends.triton.launcher import Launcher, early_launch_choices
from groot_thor_ros.backends.triton.operands import Operand, OperandFormat

_SMALLEST_ROW_PEAK = tl.constexpr(1e-20)
_LOAD_BYTES = 16
"""The most that a thread loads with one instruction."""


class GatheredRows(NamedTuple):
    """A residual stream that the norm kernel puts together as it reads.

    Row i is base[i] + factor * weight[i] * concat(first, second)[index[i]], all float32. Each part but
    `first` may be None, and an index past the end gives zeros.
    """

    first: Tensor
    second: Tensor | None = None
    row_index: Tensor | None = None
    base: Tensor | None = None
    weight: Tensor | None = None
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        if self.row_index is not None:
            return len(self.row_index), self.first.shape[1]
        return len(self.first) + (0 if self.second is None else len(self.second)), self.first.shape[1]


@triton.jit
def _gather(
    rows: GatheredRows, first_rows: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = columns < WIDTH
    source = row if rows.row_index is None else tl.load(rows.row_index + row)
    x = tl.load(rows.first + source * WIDTH + columns, mask=inside & (source < first_rows), other=0.0)
    if rows.second is not None:
        x += tl.load(rows.second + (source - first_rows) * WIDTH + columns, inside & (source >= first_rows), 0.0)
    if rows.weight is not None:
        x *= rows.factor * tl.load(rows.weight + row)
    if rows.base is not None:
        x += tl.load(rows.base + row * WIDTH + columns, mask=inside, other=0.0)
    return x


@triton.jit
def _hadamard(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each run of SIZE values times Sylvester's matrix, unnormalised: log2(SIZE) rounds of (a, b) -> (a + b, a - b)."""
    BLOCK: tl.constexpr = x.shape[0]
    for level in tl.static_range(SIZE.bit_length() - 1):
        pairs = x.reshape(BLOCK >> (level + 1), 2, 1 << level)
        # A sum over an axis stays within a warp, where a split would go through shared memory.
        pairs = tl.sum(pairs, 1, keep_dims=True) + pairs * (-2.0 * tl.arange(0, 2))[None, :, None]
        x = pairs.reshape(BLOCK)
    return x


@triton.jit(
    do_not_specialize=["first_rows", "early_launch"], do_not_specialize_on_alignment=["first_rows", "early_launch"]
)
def norm_kernel(
    residual_ptr: tl.tensor,  # [rows, WIDTH]; None if `gathered` is given
    gathered: GatheredRows,
    first_rows: tl.tensor,  # The length of `gathered.first`
    branch_ptr: tl.tensor,  # [SPLIT_K, rows, WIDTH]
    scale_ptr: tl.tensor,  # [WIDTH], or None
    shift_ptr: tl.tensor,  # [WIDTH], or None
    new_residual_ptr: tl.tensor,  # [rows, WIDTH], or None
    out: Destination,  # [rows, OUT_WIDTH]
    row_scale_ptr: tl.tensor,  # [rows], for a row-scaled output; else None
    epsilon: tl.tensor,
    early_launch: tl.tensor,  # If not 0, the next kernel may start before the wait, and else after it
    KIND: tl.constexpr,  # As in `Norm`
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,  # WIDTH, and any zeros that pad the output's rows
    BLOCK: tl.constexpr,  # OUT_WIDTH, rounded up to a power of two
    RUN: tl.constexpr,  # How many neighbouring values one thread holds, in all loads and stores alike
    SPLIT_K: tl.constexpr,  # How many partial sums the branch has; 0 without a branch
    HADAMARD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.max_contiguous(tl.arange(0, BLOCK), min(BLOCK, RUN))
    inside = columns < WIDTH
    offsets = row * WIDTH + columns
    if PDL and early_launch:
        ptx.launch_dependents()
    channel_scale = load_channel_scale(out, columns, WIDTH)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr + columns, mask=inside, other=0.0)
    if shift_ptr is not None:
        shift = tl.load(shift_ptr + columns, mask=inside, other=0.0)
    if PDL:
        ptx.wait()
        ptx.launch_dependents()

    if residual_ptr is None:
        x = _gather(gathered, first_rows, row, columns, WIDTH)
    else:
        x = tl.load(residual_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLIT_K):
        x += tl.load(branch_ptr + split * tl.num_programs(0) * WIDTH + offsets, mask=inside, other=0.0).to(tl.float32)
    if new_residual_ptr is not None:
        tl.store(new_residual_ptr + offsets, x, mask=inside)

    if KIND == "layer":
        # Both sums in one reduction, since that is the slow part.
        mean, mean_square = (tl.sum(tl.join(x, x * x), 0) * (1 / WIDTH)).split()
        x = (x - mean) * tl.rsqrt(tl.maximum(mean_square - mean * mean, 0.0) + epsilon)
    elif KIND == "rms":
        x *= tl.rsqrt(tl.sum(x * x) * (1 / WIDTH) + epsilon)
    if scale_ptr is not None:
        x *= scale
    if shift_ptr is not None:
        x += shift
    x = tl.where(inside, x * channel_scale, 0.0)

    if row_scale_ptr is not None:
        if HADAMARD:
            x = _hadamard(x, HADAMARD)
        # Magnitudes sort as their bits do, with NaN last, and a warp finds the largest integer in one instruction.
        peak = tl.max(tl.abs(x).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        peak = tl.maximum(peak, _SMALLEST_ROW_PEAK, propagate_nan=tl.PropagateNan.ALL)
        # The rotation's factor 1 / sqrt(HADAMARD) goes into the scale.
        tl.store(row_scale_ptr + row, peak * (max(HADAMARD, 1) ** -0.5 / 127))
        x *= 127 / peak
    store(out, row * OUT_WIDTH + columns, x, columns < OUT_WIDTH)


def norm(
    launcher: Launcher,
    name: str,
    residual: Tensor | GatheredRows,
    branch: Tensor | None,
    into: OperandFormat,
    *,
    kind: str = "none",
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    epsilon: float = 0.0,
    padding: int = 0,
) -> tuple[Tensor, Operand]:
    """As `Norm`, with `scale` and `shift` [width]. `branch` may be the partial sums [split_k, rows, width] of a GEMM.

    `padding` adds so many zeros to each row of the output.
    Without a branch, a residual that is a tensor is handed back as it is.
    """
    gathered = residual if isinstance(residual, GatheredRows) else None
    stream = None if isinstance(residual, GatheredRows) else residual.contiguous()
    device = launcher.gpu.device
    count = residual.shape[0] * residual.shape[1]
    width = residual.shape[1] if scale is None else len(scale)
    rows = count // width
    new_residual = stream
    if new_residual is None or branch is not None:
        new_residual = torch.empty(residual.shape, dtype=torch.float32, device=device)
    out = torch.empty((rows, width + padding), dtype=into.dtype, device=device)
    row_scale = torch.empty(rows, dtype=torch.float32, device=device) if into.row_scaled else None
    block = triton.next_power_of_2(width + padding)
    name = f"{name} norm {width}"
    config = launcher.config(name, rows, lambda: {"early_launch": early_launch_choices(count)})
    launcher.launch(
        norm_kernel,
        (rows,),
        stream,
        gathered,
        0 if gathered is None else len(gathered.first),
        None if branch is None else branch.contiguous(),
        scale,
        shift,
        None if new_residual is stream else new_residual,
        Destination.of(out, into),
        row_scale,
        epsilon,
        config["early_launch"],
        KIND=kind,
        WIDTH=width,
        OUT_WIDTH=width + padding,
        BLOCK=block,
        RUN=_LOAD_BYTES // new_residual.element_size(),
        SPLIT_K=0 if branch is None else branch.numel() // count,
        HADAMARD=into.hadamard,
        num_warps=launcher.settle(name, lambda: _warps(rows, block, launcher.gpu.processors)),
    )
    return new_residual, Operand(out, row_scale)


def _warps(rows: int, block: int, processors: int) -> int:
    """Many threads finish one row sooner. With several rows for each multiprocessor, fewer do less work in all."""
    if rows > 16 * processors and block <= 1024:
        return 1  # It sums a row without a barrier.
    if rows <= 1.5 * processors:
        values_per_thread, most_warps = 4, 16
    elif rows <= 4 * processors:
        values_per_thread, most_warps = 8, 8
    else:
        values_per_thread, most_warps = 16, 8
    return min(max(block // (32 * values_per_thread), 1), most_warps)
