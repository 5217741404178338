"""The back end that calls a model directly, with the reference's own image steps."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from groot_thor_ros.core.prompt import MAX_INSTRUCTION_TOKENS
from groot_thor_ros.core.spec import Spec
from groot_thor_ros.core.types import Array, Backend, Request, Size
from groot_thor_ros.model.inputs import Inputs, Model, Shape, Text, capacity_for, text_inputs
from groot_thor_ros.model.pixels import apply_steps
from groot_thor_ros.model.vision import patchify


class EagerBackend(Backend):
    """Without `capacities`, instructions are not padded."""

    def __init__(
        self,
        spec: Spec,
        model: Model,
        device: torch.device | str = "cpu",
        *,
        name: str = "torch",
        precision: str = "fp32",
        capacities: Sequence[int] | None = None,
    ) -> None:
        self.spec, self.model, self.device = spec, model, torch.device(device)
        self.name, self.precision = name, precision
        self._capacities = capacities or range(MAX_INSTRUCTION_TOKENS + 1)
        self.capacity = max(self._capacities)
        self._bind = lru_cache(maxsize=4)(model.bind)

    def inputs(self, request: Request) -> tuple[Shape, Inputs]:
        spec = self.spec
        capacity = capacity_for(request.tokens, self._capacities)
        shape = Shape(len(request.frames), spec.images.model_size(request.sizes), capacity)
        images = np.stack([apply_steps(frame, spec.images.steps(Size.of(frame))) for frame in request.frames])
        pixels, state, start, gain = (
            torch.from_numpy(x).to(self.device)
            for x in (images, request.state[None], request.start, request.gain[:, None])
        )
        text = text_inputs(shape.prompt(spec, request.tokens), self.model.embeddings)
        text = Text(*(x.to(self.device) for x in text))
        return shape, Inputs(patchify(pixels, spec.architecture.vision), text, state, start, gain)

    @torch.no_grad()
    def run(self, request: Request) -> Array:
        shape, inputs = self.inputs(request)
        return self._bind(shape)(inputs).cpu().numpy().copy()

    def close(self) -> None:
        self._bind.cache_clear()
        self.model.close()
        torch.cuda.empty_cache()
