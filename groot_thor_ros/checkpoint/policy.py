"""Observation in, actions out: encode, run a back end, decode."""

from collections.abc import Mapping

import numpy as np

from groot_thor_ros.checkpoint.known_keys import trained_prefix_key
from groot_thor_ros.checkpoint.spec import Spec
from groot_thor_ros.core.errors import BackendError, InputError
from groot_thor_ros.core.policy import BasePolicy
from groot_thor_ros.core.timing import seconds_of
from groot_thor_ros.core.transforms import Transforms, prefix_gain
from groot_thor_ros.core.types import Actions, Array, Backend, Observation, Prefix, Request, Size


class Policy(BasePolicy):
    """A policy whose network runs in this process. It keeps no state between calls; use it from one thread at once."""

    backend: Backend

    def __init__(self, spec: Spec, backend: Backend) -> None:
        self.spec = spec
        self.embodiment = spec.embodiment
        self.backend = backend
        self._trained_prefix_key = trained_prefix_key(spec.checkpoint.config)
        self.supports_prefix = spec.checkpoint.release.supports_prefix and not self._trained_prefix_key
        head = spec.architecture.head
        self.noise_shape = (head.padded_horizon, head.padded_action_width)
        self._transforms = Transforms(spec.embodiment, head.state_width)
        self._random = np.random.default_rng()

    def act(
        self,
        observation: Observation,
        *,
        noise: Array | None = None,
        seed: int | None = None,
        prefix: Prefix | None = None,
    ) -> Actions:
        frames = self._frames(observation)
        raw_state = np.empty(0)

        def encode() -> Request:
            """The back end calls this, on a GPU while the vision tower is already running."""
            nonlocal raw_state
            raw_state = self._transforms.read_state(observation.state)
            return self._encode(frames, raw_state, observation.instruction, noise, seed, prefix)

        normalized = self.backend.run_early(frames, encode)
        return self._decode(normalized, raw_state)

    def encode(
        self,
        observation: Observation,
        *,
        noise: Array | None = None,
        seed: int | None = None,
        prefix: Prefix | None = None,
    ) -> Request:
        """The first part of `act`, for callers that compare back ends on normalised actions."""
        frames = self._frames(observation)
        raw_state = self._transforms.read_state(observation.state)
        return self._encode(frames, raw_state, observation.instruction, noise, seed, prefix)

    def decode(self, normalized: Array, observation: Observation) -> Actions:
        """The last part of `act`: from what the back end gave for this observation to the data set's units."""
        return self._decode(normalized, self._transforms.read_state(observation.state))

    def check_instruction(self, instruction: str) -> None:
        self._tokenize(instruction)

    def warm_up(self, sizes: Mapping[str, Size]) -> float:
        return seconds_of(self.act, self.example(sizes))

    def example(self, sizes: Mapping[str, Size], seed: int = 0) -> Observation:
        """A valid observation: images of noise, and the training data's mean state."""
        frames = len(self.embodiment.frame_offsets)
        self.spec.images.model_size([Size(*size) for size in sizes.values()] * frames)  # Refuses before it allocates.
        random = np.random.default_rng(seed)
        return Observation(
            images={
                camera: random.integers(0, 256, (frames, height, width, 3), dtype=np.uint8)
                for camera, (width, height) in sizes.items()
            },
            state=self.embodiment.mean_state(),
            instruction="pick up the cube",
        )

    def close(self) -> None:
        self.backend.close()

    def _encode(
        self,
        frames: tuple[Array, ...],
        raw_state: Array,
        instruction: str,
        noise: Array | None,
        seed: int | None,
        prefix: Prefix | None,
    ) -> Request:
        head = self.spec.architecture.head
        start = np.ascontiguousarray(self._noise(noise, seed)[: head.horizon, : head.action_width])
        gain = np.ones(head.horizon, dtype=np.float32)
        if prefix is not None:
            if self._trained_prefix_key:
                raise InputError(
                    f"the checkpoint was trained with a fork's {self._trained_prefix_key}, whose way of continuing a "
                    "prefix is not supported: act without a prefix"
                )
            rows = self._transforms.encode_actions(prefix.actions, raw_state)
            overlap, width = rows.shape
            gain[:overlap] = prefix_gain(prefix, overlap)
            start[:overlap, :width] = rows
            start[:overlap, width:] = 0
        return Request(frames, self._tokenize(instruction), self._transforms.encode_state(raw_state), start, gain)

    def _decode(self, normalized: Array, raw_state: Array) -> Actions:
        # Decoding clips, which would turn an infinity into a plausible action.
        if not np.isfinite(normalized).all():
            raise BackendError(f"the {self.backend.name} back end gave a non-finite action")
        actions = self._transforms.decode_actions(normalized, raw_state)
        for name, key in self.embodiment.actions.items():
            if key.pose and not np.isfinite(actions[name]).all():
                raise InputError(f"action '{name}' is not finite: it or state '{key.reference}' is no rotation")
        return actions

    def _tokenize(self, instruction: str) -> tuple[int, ...]:
        return self.spec.prompter.tokenize(instruction, self.backend.capacity)

    def _noise(self, noise: Array | None, seed: int | None) -> Array:
        """A new float32 array of `noise_shape`."""
        if noise is None:
            if seed is not None and seed < 0:
                raise InputError(f"the seed must not be negative, but is {seed}")
            random = self._random if seed is None else np.random.default_rng(seed)
            return random.standard_normal(self.noise_shape, dtype=np.float32)
        if seed is not None:
            raise InputError("give either noise or a seed, not both")
        start = np.array(noise, dtype=np.float32)
        if start.shape != self.noise_shape:
            raise InputError(f"noise: expected shape {list(self.noise_shape)}, given {list(start.shape)}")
        if not np.isfinite(start).all():
            raise InputError("the noise is not finite")
        return start

    def _frames(self, observation: Observation) -> tuple[Array, ...]:
        """In the model's order: every camera at the oldest time, then every camera at the next."""
        histories = [self._history(observation, camera) for camera in self.embodiment.cameras]
        return tuple(frame for moment in zip(*histories, strict=True) for frame in moment)

    def _history(self, observation: Observation, camera: str) -> list[Array]:
        if camera not in observation.images:
            expected = list(self.embodiment.cameras)
            raise InputError(f"camera '{camera}' is missing: expected {expected}, given {list(observation.images)}")
        given = observation.images[camera]
        if isinstance(given, list | tuple) or np.ndim(given) == 4:
            history = [np.asarray(frame) for frame in given]
        else:
            history = [np.asarray(given)]
        offsets = self.embodiment.frame_offsets
        if len(history) == 1 and len(set(offsets)) == 1:  # The model may take the one frame several times.
            history *= len(offsets)
        if len(history) != len(offsets):
            raise InputError(f"camera '{camera}': expected {len(offsets)} frames, oldest first, given {len(history)}")
        for frame in history:
            if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
                raise InputError(
                    f"camera '{camera}': expected RGB uint8 [H, W, 3], given {frame.dtype} {list(frame.shape)}"
                )
        return history
