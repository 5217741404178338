"""Several tensors in one allocation."""

import math
from collections.abc import Sequence

import torch

_ALIGNMENT = 256

Field = tuple[Sequence[int], torch.dtype]
"""The shape and type of one tensor."""


class PackedTensors:
    """`tensors` of zeros, which are all views of the bytes in `memory`."""

    def __init__(self, fields: Sequence[Field], device: torch.device, pinned: bool = False) -> None:
        lengths = [math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT for shape, dtype in fields]
        self.memory = torch.zeros(sum(lengths), dtype=torch.uint8, device=device, pin_memory=pinned)
        pieces = zip(self.memory.split(lengths), fields, strict=True)
        self.tensors = [piece.view(dtype)[: math.prod(shape)].view(shape) for piece, (shape, dtype) in pieces]
