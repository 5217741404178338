"""Copies between the GPU's memory and pinned host memory, which a kernel can address as it does the GPU's own.

Within a graph, a kernel takes less time for this than a copy engine, to which the work must be handed over and back.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 512
"""32-bit words for each program."""


@triton.jit
def copy_kernel(source_ptr: tl.tensor, out_ptr: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(source_ptr + index, mask=index < words), mask=index < words)


def copy(source: Tensor, out: Tensor) -> None:
    """On the GPU's current stream, without waiting. Both are contiguous, and a whole number of words long."""
    assert (source.shape, source.dtype) == (out.shape, out.dtype)
    source, out = (tensor.view(-1).view(torch.int32) for tensor in (source, out))
    copy_kernel[(triton.cdiv(len(out), BLOCK),)](source, out, len(out), BLOCK=BLOCK)
