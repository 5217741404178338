"""The arithmetic of FP8, INT8 and NVFP4, as TensorRT defines it, in plain torch for any device."""

import torch
from torch import Tensor
from torch.nn import functional

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FP8_MAX, INT8_MAX, FP4_MAX = 448.0, 127.0, 6.0
BLOCK = 16
"""NVFP4 values that share one FP8 scale."""

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BITS = 0x7F800000  # Alone, they make a float32 the power of two below its size.
_LEAST_SCALE = 2.0**-24  # The least that fp16 holds.


def tensor_scale(format: str, peak: Tensor, dtype: torch.dtype) -> Tensor:
    """What values up to `peak` are divided by. ONNX keeps FP8 and INT8 scales in `dtype`, so they are exact in it."""
    if format == "nvfp4":
        return (peak / (FP4_MAX * FP8_MAX)).clamp(min=_LEAST_SCALE**2)
    if format == "fp8":
        return (peak / FP8_MAX).clamp(min=_LEAST_SCALE).log2().ceil().exp2()
    return (peak / INT8_MAX).clamp(min=_LEAST_SCALE).to(dtype).float()


def encode(format: str, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """float32 [rows, width] as values of the format, saturating, and for NVFP4 the blocks' FP8 scales."""
    if format == "fp8":
        return _fp8(x / scale), None
    if format == "int8":
        return (x / scale).round().clamp(-INT8_MAX - 1, INT8_MAX).to(torch.int8), None
    blocks = functional.pad(x, (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    block_scale = _fp8(blocks.abs().amax(2) / (FP4_MAX * scale))
    divisor = (block_scale.float() * scale)[:, :, None]
    values = (blocks / torch.where(divisor > 0, divisor, torch.inf)).clamp_(-FP4_MAX, FP4_MAX).flatten(1)
    spacing = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1).div_(2)
    return values.div_(spacing).round_().mul_(spacing), block_scale


def decode(values: Tensor, block_scale: Tensor | None, scale: Tensor) -> Tensor:
    """float32. NVFP4 rows keep the zeros that filled their last block."""
    if block_scale is None:
        return values.float() * scale
    return (values.unflatten(1, (-1, BLOCK)) * (block_scale.float() * scale)[:, :, None]).flatten(1)


def pack_fp4(values: Tensor) -> Tensor:
    """uint8 [rows, width / 2], the first of each pair in the low bits."""
    sizes = values.abs()
    codes = torch.minimum(2 * sizes, sizes + 2).clamp_(max=7).to(torch.uint8)  # Their places in _FP4.
    codes |= (values < 0).to(torch.uint8) << 3
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack_fp4(packed: Tensor) -> Tensor:
    signed = [*_FP4, *(-value for value in _FP4)]
    pairs = torch.tensor([(low, high) for high in signed for low in signed], device=packed.device)
    return functional.embedding(packed.int(), pairs).flatten(1)


def _fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
