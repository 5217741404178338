"""The back end that replays a whole call, from camera frames to the action, as one CUDA graph."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from groot_thor_ros.core.spec import Spec
from groot_thor_ros.core.types import Array, Request, Size
from groot_thor_ros.cuda.capture import capture
from groot_thor_ros.cuda.staging import Staging
from groot_thor_ros.model.inputs import Model, Shape, Text, capacity_for, text_inputs

MAX_CAMERA_SETUPS = 4

log = logging.getLogger(__name__)


class Call:
    """The graph for one camera set-up and one instruction capacity, with all that it points at."""

    def __init__(self, spec: Spec, model: Model, shape: Shape, staging: Staging, pool: Any) -> None:
        self.spec, self.shape, self.staging, self._model = spec, shape, staging, model
        self.text = Text(*(x.to(staging.device) for x in text_inputs(shape.prompt(spec), model.embeddings)))
        self._tokens: tuple[int, ...] = ()
        self._pinned = Text(*(torch.empty_like(x, device="cpu", pin_memory=True) for x in self.text))
        head = spec.architecture.head
        self._action = torch.empty((head.horizon, head.action_width), pin_memory=True)
        self.action = self._action.numpy()
        self.function = model.bind(shape)
        self._enqueue()  # Compiles, tunes and allocates, none of which a capture allows.
        self.graph = capture(self._enqueue, pool)
        self.graph.replay()  # The first replay uploads the graph.

    def instruct(self, tokens: tuple[int, ...]) -> None:
        if tokens != self._tokens:
            fresh = text_inputs(self.shape.prompt(self.spec, tokens), self._model.embeddings)
            for values, pinned, target in zip(fresh, self._pinned, self.text, strict=True):
                pinned.numpy()[...] = values.numpy()
                target.copy_(pinned, non_blocking=True)
            self._tokens = tokens

    def _enqueue(self) -> None:
        self._action.copy_(self.function(self.staging.upload(self.text)), non_blocking=True)


class GraphBackend:
    """The first request from a camera set-up captures a graph for every capacity; none stalls after that."""

    def __init__(
        self, spec: Spec, model: Model, device: torch.device, *, name: str, precision: str, capacities: Sequence[int]
    ) -> None:
        self.spec, self.model, self.device = spec, model, torch.device(device)
        self.name, self.precision = name, precision
        self._capacities = sorted(capacities)
        self.capacity = self._capacities[-1]
        self.stream = torch.cuda.Stream(self.device)
        self._setups: dict[tuple[Size, ...], dict[int, Call]] = {}

    def run(self, request: Request) -> Array:
        call = self.call(request)
        call.staging.write(request)
        call.instruct(request.tokens)
        call.graph.replay()
        torch.cuda.current_stream(self.device).synchronize()
        return call.action.copy()

    def call(self, request: Request) -> Call:
        if (calls := self._setups.get(request.sizes)) is None:
            with torch.cuda.stream(self.stream):
                calls = self._capture(request)
        return calls[capacity_for(request.tokens, self._capacities)]

    def close(self) -> None:
        # Graphs go first: they point into the model's weights and, for TensorRT, its contexts.
        while self._setups:
            self._drop_oldest()
        self.model.close()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def _capture(self, request: Request) -> dict[int, Call]:
        sizes = request.sizes
        size = self.spec.images.model_size(sizes)
        log.info("preparing the %s back end for frames of %s", self.name, ", ".join(map(str, sizes)))
        if len(self._setups) == MAX_CAMERA_SETUPS:
            self._drop_oldest()
        torch.cuda.synchronize(self.device)  # The weights were written on another stream.
        staging = Staging(self.spec, sizes, self.device)
        staging.write(request)
        pool = torch.cuda.graph_pool_handle()  # The graphs never run together, and so share their scratch memory.
        self._setups[sizes] = {
            capacity: Call(self.spec, self.model, Shape(len(sizes), size, capacity), staging, pool)
            for capacity in self._capacities
        }
        self.stream.synchronize()
        torch.cuda.empty_cache()
        return self._setups[sizes]

    def _drop_oldest(self) -> None:
        for call in self._setups.pop(next(iter(self._setups))).values():
            call.graph.reset()
