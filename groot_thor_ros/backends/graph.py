"""The back end that replays a call as two CUDA graphs: camera frames to image features, then on to the action.

The host encodes the state, the noise and the instruction while the first one runs.
"""

import logging
from collections.abc import Callable, Sequence

import torch

from groot_thor_ros.backends.capture import capture, capture_stream
from groot_thor_ros.backends.triton.kernels.copy import copy
from groot_thor_ros.backends.triton.staging import FrameStaging, InstructionStaging, StateStaging
from groot_thor_ros.checkpoint.spec import Spec
from groot_thor_ros.core.types import Array, Backend, Request, Size
from groot_thor_ros.model.inputs import Inputs, Model, Shape, capacity_for

MAX_CAMERA_SETUPS = 4

log = logging.getLogger(__name__)


class CapturedCall:
    """The graphs for one set of frame sizes, with all the memory that they point at.

    There is one graph for the vision tower, and one for the rest for each capacity of the instruction.
    """

    def __init__(
        self, spec: Spec, model: Model, device: torch.device, capacities: Sequence[int], request: Request
    ) -> None:
        size = spec.images.model_size(request.sizes)
        shapes = {capacity: Shape(len(request.frames), size, capacity) for capacity in capacities}
        self.frames = FrameStaging(spec, request.sizes, device)
        self.state = StateStaging(spec, device)
        self.instructions = {
            capacity: InstructionStaging(spec, model.embeddings, shape, device) for capacity, shape in shapes.items()
        }
        self.passes = {capacity: model.bind(shape) for capacity, shape in shapes.items()}
        self.vision_graph = torch.cuda.CUDAGraph()
        self.action_graphs = {capacity: torch.cuda.CUDAGraph() for capacity in capacities}
        head = spec.architecture.head
        self._pinned_action = torch.empty((head.horizon, head.action_width), pin_memory=True)
        self.action = self._pinned_action.numpy()
        self.frames.write(request.frames)
        self.state.write(request)
        try:
            self._capture()
        except BaseException:
            self.close()  # A traceback would keep the graphs alive longer than what they point at.
            raise

    def inputs(self, capacity: int) -> Inputs:
        """The network's inputs, as they were last written."""
        return self.state.inputs(self.frames.patches(), self.instructions[capacity].text)

    def close(self) -> None:
        for graph in (self.vision_graph, *self.action_graphs.values()):
            graph.reset()

    def _capture(self) -> None:
        for capacity, forward in self.passes.items():
            # This compiles, autotunes and allocates, none of which a capture allows.
            copy(forward(self.inputs(capacity)), self._pinned_action)

        pool = torch.cuda.graph_pool_handle()  # The graphs never run together, and so share their scratch memory.
        with capture(self.vision_graph, pool):
            patches = self.frames.patches()
            self._images = self.passes[min(self.passes)].vision(patches)
        self.vision_graph.replay()  # The first replay uploads a graph.
        for capacity, graph in self.action_graphs.items():
            with capture(graph, pool):
                inputs = self.state.inputs(patches, self.instructions[capacity].text)
                copy(self.passes[capacity].after_vision(self._images, inputs), self._pinned_action)
            graph.replay()


class GraphBackend(Backend):
    """The first request from a camera set-up captures the graphs for every capacity; none stalls after that."""

    def __init__(
        self, spec: Spec, model: Model, device: torch.device, *, name: str, precision: str, capacities: Sequence[int]
    ) -> None:
        self.spec = spec
        self.model = model
        self.device = torch.device(device)
        self.name = name
        self.precision = precision
        self.capacities = sorted(capacities)
        self.capacity = self.capacities[-1]
        self.stream = capture_stream(self.device)
        self.captured: dict[tuple[Size, ...], CapturedCall] = {}

    def run(self, request: Request) -> Array:
        return self.run_early(request.frames, lambda: request)

    def run_early(self, frames: tuple[Array, ...], encode: Callable[[], Request]) -> Array:
        call = self.captured.get(tuple(map(Size.of, frames)))
        if call is None:
            request = encode()
            self._prepare(request)
            return self.run(request)
        call.frames.write(frames)
        call.vision_graph.replay()
        try:
            request = encode()
            capacity = capacity_for(request.tokens, self.capacities)
            call.state.write(request)
            call.instructions[capacity].send(request.tokens)
            call.action_graphs[capacity].replay()
        finally:
            torch.cuda.current_stream(self.device).synchronize()
        return call.action.copy()

    def close(self) -> None:
        # Graphs go first: they point into the model's weights and, for TensorRT, its contexts.
        while self.captured:
            self._drop_oldest()
        self.model.close()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def _prepare(self, request: Request) -> None:
        self.spec.images.model_size(request.sizes)  # Frames that are refused must not cost a set-up its place.
        log.info("preparing the %s back end for frames of %s", self.name, ", ".join(map(str, request.sizes)))
        if len(self.captured) == MAX_CAMERA_SETUPS:
            self._drop_oldest()
        torch.cuda.synchronize(self.device)  # The weights were written on another stream.
        with torch.cuda.stream(self.stream):
            self.captured[request.sizes] = CapturedCall(self.spec, self.model, self.device, self.capacities, request)
        self.stream.synchronize()
        torch.cuda.empty_cache()

    def _drop_oldest(self) -> None:
        self.captured.pop(next(iter(self.captured))).close()
