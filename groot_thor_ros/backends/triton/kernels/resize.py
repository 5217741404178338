"""Crops and resizes of uint8 frames, rounding as the libraries that training used do."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from groot_thor_ros.backends.triton.taps import ResizePass, plan_passes
from groot_thor_ros.checkpoint.architecture import VisionConfig
from groot_thor_ros.checkpoint.images import ImageStep
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.vision import in_patch_order

BLOCK = 256
"""Output values for each program."""


@triton.jit
def resize_kernel(
    source_ptr: tl.tensor,
    out_ptr: tl.tensor,
    places_ptr: tl.tensor,
    x_indices_ptr: tl.tensor,
    x_weights_ptr: tl.tensor,
    y_indices_ptr: tl.tensor,
    y_weights_ptr: tl.tensor,
    source_row_stride: tl.tensor,
    source_frame_stride: tl.tensor,
    out_row_stride: tl.tensor,
    out_frame_stride: tl.tensor,
    factor: tl.tensor,
    tie_break: tl.tensor,
    ARITHMETIC: tl.constexpr,
    X_TAPS: tl.constexpr,
    Y_TAPS: tl.constexpr,
    X_BITS: tl.constexpr,
    Y_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One `ResizePass`, whose fields the arguments are, over contiguous uint8 [frames, h, w, 3].

    The output is like the source or, with the `places_ptr` of `PatchMaker`, the float32 patches of `patchify`.
    The grid is (blocks of one frame's output values, frames).
    """
    offset = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < out_frame_stride
    y = offset // out_row_stride
    x = offset % out_row_stride // 3
    channel = offset % 3
    if places_ptr is not None:
        place = tl.load(places_ptr + offset, mask=inside)
    source_ptr += tl.program_id(1).to(tl.int64) * source_frame_stride + channel
    total = tl.zeros((BLOCK,), y_weights_ptr.dtype.element_ty)
    for y_tap in tl.range(Y_TAPS, loop_unroll_factor=min(Y_TAPS, 6)):
        row = tl.load(y_indices_ptr + y * Y_TAPS + y_tap, mask=inside, other=-1)
        row_sum = tl.zeros_like(total)
        for x_tap in tl.static_range(X_TAPS):
            column = tl.load(x_indices_ptr + x * X_TAPS + x_tap)
            pixel = tl.load(source_ptr + row * source_row_stride + column * 3, mask=(row >= 0) & (column >= 0), other=0)
            row_sum += pixel.to(total.dtype) * tl.load(x_weights_ptr + x * X_TAPS + x_tap)
        weight = tl.load(y_weights_ptr + y * Y_TAPS + y_tap, mask=inside, other=0)
        if ARITHMETIC == "average":
            total += weight * row_sum
        elif ARITHMETIC == "opencv":
            total += (weight * (row_sum >> 4)) >> 16  # Leaves 2 of the 22 fraction bits.
        else:
            total += weight * _to_byte(row_sum, X_BITS)
    if ARITHMETIC == "average":
        # Adding 2^23 leaves no bits for a fraction, which rounds it half to even.
        value = tl.minimum((total * factor + tie_break + 8388608.0).to(tl.int32) - 8388608, 255)
    else:
        value = _to_byte(total, 2 if ARITHMETIC == "opencv" else Y_BITS)
    out_ptr += tl.program_id(1) * out_frame_stride
    if places_ptr is None:
        tl.store(out_ptr + offset, value.to(tl.uint8), mask=inside)
    else:
        tl.store(out_ptr + place, (value - 128) * (1 / 128), mask=inside)


@triton.jit
def _to_byte(value: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A fixed-point value with that many fraction bits, rounded and clamped to 0..255."""
    return tl.minimum(tl.maximum((value + (1 << (BITS - 1))) >> BITS, 0), 255)


class PatchMaker:
    """Carries out image steps on frames of one size. The last pass also does the work of `patchify`."""

    def __init__(self, source: Size, steps: Sequence[ImageStep], vision: VisionConfig, device: torch.device) -> None:
        self._passes = [(resize, _upload_tables(resize, device)) for resize in plan_passes(source, steps)]
        width, height = self._passes[-1][0].size
        numbered = torch.arange(height * width * 3).view(1, height, width, 3)
        self._places = in_patch_order(numbered, vision).flatten().argsort().int().to(device)
        """For each value of a resized frame, where it goes among the values of the frame's patches."""

    def __call__(self, frames: Tensor, patches: Tensor) -> None:
        """From uint8 [frames, h, w, 3] into `patches`, as `patchify` makes them. Both are contiguous."""
        assert frames.is_contiguous() and patches.is_contiguous()
        for resize, tables in self._passes[:-1]:
            resized = frames.new_empty((len(frames), resize.size.height, resize.size.width, 3))
            _launch(resize, tables, frames, resized, None)
            frames = resized
        _launch(*self._passes[-1], frames, patches, self._places)


def _launch(resize: ResizePass, tables: list[Tensor], frames: Tensor, out: Tensor, places: Tensor | None) -> None:
    frame_values = resize.size.height * resize.size.width * 3
    assert out.numel() == len(frames) * frame_values
    resize_kernel[triton.cdiv(frame_values, BLOCK), len(frames)](
        frames,
        out,
        places,
        *tables,
        frames.stride(1),
        frames[0].numel(),
        resize.size.width * 3,
        frame_values,
        resize.factor,
        resize.tie_break,
        ARITHMETIC=resize.arithmetic,
        X_TAPS=resize.x.count,
        Y_TAPS=resize.y.count,
        X_BITS=resize.x.bits,
        Y_BITS=resize.y.bits,
        BLOCK=BLOCK,
        enable_fp_fusion=False,  # OpenCV rounds each product.
    )


def _upload_tables(resize: ResizePass, device: torch.device) -> list[Tensor]:
    """The indices and the weights for x, then for y."""
    tables = []
    for taps in (resize.x, resize.y):
        tables += [taps.indices.astype("int32", order="C"), taps.weights.copy()]
    return [torch.from_numpy(table).to(device) for table in tables]
