"""The smallest use of Triton that needs all that the real kernels do: a C compiler, headers and an assembler."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(place: tl.tensor) -> None:
    tl.store(place, 1.0)


def run_kernel(device: torch.device) -> bool:
    """Whether the kernel had its effect."""
    value = torch.zeros(1, device=device)
    _store_one[(1,)](value)
    return value.item() == 1
