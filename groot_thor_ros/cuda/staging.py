"""A request's way onto the GPU: one pinned buffer, one copy, then the image steps there."""

import math
from itertools import groupby

import torch
from torch import Tensor

from groot_thor_ros.core.spec import Spec
from groot_thor_ros.core.types import Request, Size
from groot_thor_ros.cuda.kernels.resize import Resizer
from groot_thor_ros.model.inputs import Inputs, Text
from groot_thor_ros.model.vision import patchify

_ALIGNMENT = 256


class Staging:
    """For requests whose frames have the given sizes."""

    def __init__(self, spec: Spec, sizes: tuple[Size, ...], device: torch.device) -> None:
        self.device, self._vision, head = device, spec.architecture.vision, spec.architecture.head
        runs = [(size, len(list(frames))) for size, frames in groupby(sizes)]
        self._resizers = [Resizer(size, spec.images.steps(size), device) for size, _ in runs]
        floats = (1, head.state_width * head.state_history), (head.horizon, head.action_width), (head.horizon, 1)
        fields: list[tuple[tuple[int, ...], torch.dtype]] = [(shape, torch.float32) for shape in floats]
        fields += [((count, size.height, size.width, 3), torch.uint8) for size, count in runs]
        lengths = [math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT for shape, dtype in fields]
        self._host = torch.empty(sum(lengths), dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._mirror = torch.empty_like(self._host, device=device)

        def views(buffer: Tensor) -> list[Tensor]:
            pieces = zip(buffer.split(lengths), fields, strict=True)
            return [piece.view(dtype)[: math.prod(shape)].view(shape) for piece, (shape, dtype) in pieces]

        state, start, gain, *batches = (view.numpy() for view in views(self._host))
        self._slots = [state[0], start, gain[:, 0], *(frame for batch in batches for frame in batch)]
        self._views = views(self._mirror)

    def write(self, request: Request) -> None:
        """On the host."""
        for slot, values in zip(
            self._slots, (request.state, request.start, request.gain, *request.frames), strict=True
        ):
            slot[...] = values

    def upload(self, text: Text) -> Inputs:
        """On the GPU's current stream, without waiting."""
        self._mirror.copy_(self._host, non_blocking=True)
        state, start, gain, *batches = self._views
        images = [resize(batch) for resize, batch in zip(self._resizers, batches, strict=True)]
        patches = patchify(torch.cat(images) if len(images) > 1 else images[0], self._vision)
        return Inputs(patches, text, state, start, gain)
