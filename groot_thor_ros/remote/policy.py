"""A policy that runs on a server, ours or NVIDIA's."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from groot_thor_ros.checkpoint.embodiments import MODALITIES
from groot_thor_ros.checkpoint.metadata import open_checkpoint
from groot_thor_ros.checkpoint.prompt import check_text
from groot_thor_ros.core.embodiment import Embodiment
from groot_thor_ros.core.errors import BackendError, InputError
from groot_thor_ros.core.fields import Fields
from groot_thor_ros.core.policy import BasePolicy
from groot_thor_ros.core.server import ServerSettings
from groot_thor_ros.core.timing import seconds_of
from groot_thor_ros.core.types import Actions, Array, Observation, Prefix, Size
from groot_thor_ros.remote.client import Client
from groot_thor_ros.remote.description import configs_of, described_embodiment, embodiment_from_configs
from groot_thor_ros.remote.errors import ErrorReply
from groot_thor_ros.remote.layout import BatchLayout, first_not_finite
from groot_thor_ros.remote.options import write_options
from groot_thor_ros.remote.service import FAILED

PREPARE_TIMEOUT = 300.0
"""Seconds that a server may take to prepare for cameras of a new size."""

log = logging.getLogger(__name__)


@dataclass
class RemoteBackend:
    """What status messages and reports show as the back end of a policy on a server."""

    name: str
    precision: str


class RemotePolicy(BasePolicy):
    """Like `Policy`, without the parts that reach into the network: `spec`, `encode` and `decode`.

    `expected` holds the settings of `load_policy` that a server has fixed, such as `precision`. Each that is not None
    must be the server's.
    """

    def __init__(self, address: str, embodiment: str | None, settings: ServerSettings, **expected: Any) -> None:
        self.address = address
        self.timeout = settings.timeout
        self._client = Client(address, settings)
        self.description = self._client.identity.description
        """The server's answer to `describe`. NVIDIA's has none."""
        description = Fields(self.description, f"the description of {address}")
        self._is_our_server = bool(self.description)
        self.supports_seed = self._is_our_server
        self._flat = False
        self._warned_of_seed = False
        with ExitStack() as stack:
            stack.callback(self.close)
            self.backend = RemoteBackend("remote", description.text("precision", "unknown precision"))
            self.supports_prefix = description.flag("supports_prefix", False)
            self.noise_shape = description.integers("noise_shape", ())
            self._check_settings(expected)
            if self._is_our_server:
                self.embodiment = described_embodiment(description)
                if embodiment and not self._client.call("is_embodiment", {"name": embodiment}, self.timeout):
                    raise InputError(f"the server {address} runs '{self.embodiment.tag}', not '{embodiment}'")
            elif settings.checkpoint:
                self.embodiment = self._from_checkpoint(settings.checkpoint, embodiment)
            else:
                self.embodiment = self._from_trial(embodiment or "unnamed", settings)
            stack.pop_all()

    @property
    def summary(self) -> str:
        """One line for the log and the doctor: what the server runs, and whether the connection is encrypted."""
        where = f"{self.address} ({'encrypted' if self._client.encrypted else 'not encrypted'})"
        if not self._is_our_server:
            return f"{where} has only NVIDIA's protocol: no seed, no real-time chunking"
        words = "{model}, embodiment {embodiment}: {backend} back end in {precision}, {denoising_steps} denoising steps"
        return f"GR00T {words.format_map(self.description)}, on {where}"

    def act(
        self,
        observation: Observation,
        *,
        noise: Array | None = None,
        seed: int | None = None,
        prefix: Prefix | None = None,
    ) -> Actions:
        """One chunk of actions. Raises BackendError if the server is gone or late; the next call connects again."""
        if self._is_our_server:
            return self._ask(observation, write_options(noise, seed, prefix), self.timeout)
        if noise is not None or prefix is not None:
            raise InputError(f"the server {self.address} takes neither noise nor a prefix; `groot_thor serve` does")
        if seed is not None and not self._warned_of_seed:
            self._warned_of_seed = True
            log.warning("the server %s takes no seed, so its answers cannot be repeated", self.address)
        return self._ask(observation, None, self.timeout)

    def abandon(self) -> None:
        """From another thread: make the call in progress, if any, raise BackendError now."""
        self._client.abandon()

    def check_instruction(self, instruction: str) -> None:
        """Checks the text alone. The server counts its tokens, at the first `act`."""
        check_text(instruction)

    def warm_up(self, sizes: Mapping[str, Size]) -> float:
        """Lets the server prepare for cameras of these sizes."""
        return seconds_of(self._ask, self.example(sizes), None, max(PREPARE_TIMEOUT, self.timeout))

    def example(self, sizes: Mapping[str, Size], seed: int = 0) -> Observation:
        """A valid observation: plain images, and the training data's mean state where that is known."""
        if unknown := [name for name, key in self.embodiment.state.items() if not key.width]:
            raise InputError(
                f"the server {self.address} does not say how wide state '{unknown[0]}' is. Give its joints or "
                "indices in the robot file, or the server's checkpoint as `server: {checkpoint: FOLDER}`"
            )
        frames = len(self.embodiment.frame_offsets)
        shade = (128 + seed) % 256
        images = {key: np.full((frames, height, width, 3), shade, np.uint8) for key, (width, height) in sizes.items()}
        return Observation(images, self.embodiment.mean_state(), "pick up the cube")

    def close(self) -> None:
        self._client.close()

    def _ask(self, observation: Observation, options: dict[str, Any] | None, timeout: float) -> Actions:
        """Calls `get_action`, and once more in the other layout if the server wants that."""
        try:
            return self._get_action(observation, options, timeout)
        except ErrorReply as error:
            if self._is_our_server:
                if error.reason.startswith(FAILED):
                    raise
                raise InputError(str(error)) from None
            # NVIDIA's server takes one layout, and only the key that it says is missing tells which.
            key_of_other_layout = "video" if self._flat else f"video.{self.embodiment.cameras[0]}"
            if f"'{key_of_other_layout}'" not in error.reason:
                raise
        self._flat = not self._flat
        return self._get_action(observation, options, timeout)

    def _get_action(self, observation: Observation, options: dict[str, Any] | None, timeout: float) -> Actions:
        layout = BatchLayout(self.embodiment, self._flat)
        batch = layout.write_observation(observation, self._client.identity.configs["language"]["modality_keys"])
        reply = self._client.call("get_action", {"observation": batch, "options": options}, timeout)
        try:
            actions = layout.read_actions(reply[0] if isinstance(reply, list) and reply else reply)
        except InputError as error:
            raise BackendError(f"the server {self.address} gave an unfit answer: {error}") from None
        if (name := first_not_finite(actions)) is not None:
            raise BackendError(f"the server {self.address} gave a non-finite value for action '{name}'")
        return actions

    def _check_settings(self, expected: Mapping[str, Any]) -> None:
        for name, wanted in expected.items():
            actual = self.description.get(name)
            if wanted is None or wanted == actual:
                continue
            fact = f"does not tell its {name}" if actual is None else f"runs with {name} {actual}"
            raise InputError(
                f"the server {self.address} {fact}, but {wanted} was asked for: "
                "choose it where the server is started, and leave it out here"
            )

    def _from_checkpoint(self, source: str, name: str | None) -> Embodiment:
        """The embodiment in a local copy of the server's checkpoint, if its modality configs are the server's."""
        checkpoint = open_checkpoint(source)
        embodiment = checkpoint.embodiment(name)
        expected = configs_of(checkpoint, embodiment.tag)
        given = self._client.identity.configs
        for modality, field in product(MODALITIES, ("modality_keys", "delta_indices", "action_configs")):
            if expected[modality][field] != given[modality][field]:
                raise InputError(
                    f"the server {self.address} does not run '{embodiment.tag}' of {source}: {modality}: {field}: "
                    f"expected {expected[modality][field]}, given {given[modality][field]}"
                )
        return embodiment

    def _from_trial(self, tag: str, settings: ServerSettings) -> Embodiment:
        """The embodiment that the modality configs outline, with the widths of the actions that a trial call returns.

        Without a robot file there is nothing to make that call from. The widths then stay unknown, and are not checked.
        """
        configs = self._client.identity.configs
        widths = settings.state_widths
        self.embodiment = embodiment_from_configs(tag, configs, widths, {})
        if not settings.sizes:
            return self.embodiment
        self._check_keys("cameras", self.embodiment.cameras, settings.sizes)
        self._check_keys("state", self.embodiment.state, widths)
        try:
            actions = self._ask(self.example(settings.sizes), None, max(PREPARE_TIMEOUT, self.timeout))
        except ErrorReply as error:
            raise InputError(f"{error} (to a trial call: is the state {dict(widths)} values wide?)") from None
        action_widths = {name: values.shape[1] for name, values in actions.items()}
        return embodiment_from_configs(tag, configs, widths, action_widths)

    def _check_keys(self, what: str, expected: Collection[str], given: Collection[str]) -> None:
        if set(expected) != set(given):
            raise InputError(f"{what}: the server {self.address} expects {list(expected)}, given {list(given)}")
