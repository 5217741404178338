"""A request's way onto the GPU: pinned buffers, then the image steps there."""

from collections.abc import Sequence
from itertools import groupby

import cv2
import torch
from torch import Tensor

from groot_thor_ros.backends.triton.kernels.copy import copy
from groot_thor_ros.backends.triton.kernels.resize import PatchMaker
from groot_thor_ros.backends.triton.memory import Field, PackedTensors
from groot_thor_ros.checkpoint.spec import Spec
from groot_thor_ros.core.types import Array, Request, Size
from groot_thor_ros.model.inputs import Inputs, Shape, TextInputs, text_inputs

_SMALL_FRAME_BYTES = 1 << 18
"""One core has copied a frame of this size before others could wake up to help."""


class PinnedArrays:
    """`arrays` in pinned host memory, and `tensors` like them on the GPU, which one copy brings up to date."""

    def __init__(self, fields: Sequence[Field], device: torch.device) -> None:
        self._host = PackedTensors(fields, torch.device("cpu"), pinned=device.type == "cuda")
        self._device = PackedTensors(fields, device)
        self.arrays = [tensor.numpy() for tensor in self._host.tensors]
        self.tensors = self._device.tensors

    def write(self, *values: Array) -> None:
        """Fill every array."""
        for array, value in zip(self.arrays, values, strict=True):
            array[...] = value

    def upload(self) -> None:
        """On the GPU's current stream, without waiting."""
        copy(self._host.memory, self._device.memory)


class FrameStaging:
    """From camera frames of the given sizes to the vision tower's patches. Neighbours of one size form a batch."""

    def __init__(self, spec: Spec, sizes: tuple[Size, ...], device: torch.device) -> None:
        batches = [(size, len(list(frames))) for size, frames in groupby(sizes)]
        vision = spec.architecture.vision
        width, height = spec.images.model_size(sizes)
        self._patches_shape = (len(sizes), width * height // vision.patch**2, vision.patch**2 * 3)
        self._makers = [PatchMaker(size, spec.images.steps(size), vision, device) for size, _ in batches]
        fields = [((count, size.height, size.width, 3), torch.uint8) for size, count in batches]
        self._pinned = PinnedArrays(fields, device)
        self._slots = [slot for batch in self._pinned.arrays for slot in batch]

    def write(self, frames: Sequence[Array]) -> None:
        """Copy RGB uint8 frames [height, width, 3] of any memory layout into pinned memory."""
        for slot, frame in zip(self._slots, frames, strict=True):
            if frame.strides[2] < 0:  # The usual `bgr[..., ::-1]`, which would be copied byte by byte.
                cv2.cvtColor(frame[..., ::-1], cv2.COLOR_BGR2RGB, dst=slot)
            elif frame.nbytes <= _SMALL_FRAME_BYTES:
                slot[...] = frame
            else:  # Unlike numpy, OpenCV shares a copy among the cores, and unlike torch it leaves none spinning.
                rows = (len(slot), -1)
                cv2.threshold(frame.reshape(rows), 0, 255, cv2.THRESH_TOZERO, dst=slot.reshape(rows))  # An identity.

    def patches(self) -> Tensor:
        """Upload the frames that were written, and make `Inputs.patches` of them."""
        self._pinned.upload()
        batches = self._pinned.tensors
        patches = batches[0].new_empty(self._patches_shape, dtype=torch.float32)
        shares = patches.split([len(batch) for batch in batches])
        for make_patches, batch, share in zip(self._makers, batches, shares, strict=True):
            make_patches(batch, share)
        return patches.flatten(0, 1)


class StateStaging:
    """The `state`, `start` and `gain` of `Inputs`."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        head = spec.architecture.head
        shapes = [(1, head.state_width * head.state_history), (head.horizon, head.action_width), (head.horizon, 1)]
        self._pinned = PinnedArrays([(shape, torch.float32) for shape in shapes], device)

    def write(self, request: Request) -> None:
        self._pinned.write(request.state, request.start, request.gain[:, None])

    def inputs(self, patches: Tensor, text: TextInputs) -> Inputs:
        """Upload the values that were written, and complete the inputs with them."""
        self._pinned.upload()
        return Inputs(patches, text, *self._pinned.tensors)


class InstructionStaging:
    """The latest instruction that took one shape's capacity. It is uploaded only when it changes."""

    def __init__(self, spec: Spec, embeddings: Tensor, shape: Shape, device: torch.device) -> None:
        self._encode = lambda tokens: text_inputs(shape.prompt(spec, tokens), embeddings)
        self._tokens: tuple[int, ...] = ()
        empty = self._encode(self._tokens)
        self._pinned = PinnedArrays([(tensor.shape, tensor.dtype) for tensor in empty], device)
        self._upload(empty)
        self.text = TextInputs(*self._pinned.tensors)

    def send(self, tokens: tuple[int, ...]) -> None:
        if tokens != self._tokens:
            self._upload(self._encode(tokens))
            self._tokens = tokens

    def _upload(self, text: TextInputs) -> None:
        self._pinned.write(*(tensor.numpy() for tensor in text))
        self._pinned.upload()
