"""What a policy offers wherever its network runs: in this process or on a server."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol, Self

from groot_thor_ros.core.embodiment import Embodiment
from groot_thor_ros.core.types import Actions, Array, Observation, Prefix, Size


class NamedBackend(Protocol):
    """All that is known of a back end which may be on a server."""

    name: str
    precision: str


class BasePolicy(ABC):
    embodiment: Embodiment
    backend: NamedBackend
    noise_shape: tuple[int, ...]
    """Of `act`'s `noise`. Empty where a server does not tell."""
    supports_prefix: bool
    """Whether it can do real-time chunking."""
    supports_seed = True
    """Whether a seed makes a call repeatable."""

    @abstractmethod
    def act(
        self,
        observation: Observation,
        *,
        noise: Array | None = None,
        seed: int | None = None,
        prefix: Prefix | None = None,
    ) -> Actions:
        """One chunk of actions, all finite. Give `noise` or a `seed` to make the call repeatable."""

    @abstractmethod
    def check_instruction(self, instruction: str) -> None:
        """Raise InputError if `act` would refuse it. Safe to call while another thread is in `act`."""

    @abstractmethod
    def warm_up(self, sizes: Mapping[str, Size]) -> float:
        """Compile, capture and run once for cameras of these sizes, so that `act` is fast from the start.

        Returns the seconds that this took, without the time to make up an observation.
        """

    @abstractmethod
    def example(self, sizes: Mapping[str, Size], seed: int = 0) -> Observation:
        """A valid observation from cameras of these sizes. Each seed gives other images."""

    @abstractmethod
    def close(self) -> None:
        """Free the weights, or the connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
