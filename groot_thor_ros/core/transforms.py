"""Between the data set's units and the model's: states in, actions out, and prefixes back in."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from groot_thor_ros.core.embodiment import Embodiment
from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.scaling import Scaling
from groot_thor_ros.core.types import Actions, Array, Prefix


def _columns(widths: Mapping[str, int]) -> dict[str, slice]:
    ends = np.cumsum(list(widths.values())).tolist()
    return {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}


def _join(values: Mapping[str, ArrayLike], columns: dict[str, slice], rows: int, what: str) -> Array:
    """Every key's values side by side as float64 [rows, total width], checked."""
    blocks = []
    for name, span in columns.items():
        if name not in values:
            raise InputError(f"{what} '{name}' is missing: expected {list(columns)}, given {list(values)}")
        try:
            block = np.asarray(values[name], dtype=np.float64)
        except (TypeError, ValueError):
            raise InputError(f"{what} '{name}' must be an array of numbers") from None
        shape = (rows, span.stop - span.start)
        if (1,) * (2 - block.ndim) + block.shape != shape:
            expected = shape[1:] if rows == 1 else shape
            raise InputError(f"{what} '{name}': expected shape {list(expected)}, given {list(block.shape)}")
        blocks.append(block.reshape(shape))
    joined = np.concatenate(blocks, axis=1)
    if not np.isfinite(joined).all():
        name = next(name for name, span in columns.items() if not np.isfinite(joined[:, span]).all())
        raise InputError(f"{what} '{name}' is not finite")
    return joined


class Transforms:
    """An embodiment's scalings, joined once so that a call costs a few array operations."""

    def __init__(self, embodiment: Embodiment, state_width: int) -> None:
        self._embodiment = embodiment
        self._state_width = state_width
        states, actions = embodiment.state.values(), embodiment.actions.values()
        self._state_columns = _columns({key.name: key.width for key in states})
        self._action_columns = _columns({key.name: key.width for key in actions})
        self._states = Scaling.join([key.scaling for key in states], len(embodiment.state_offsets))
        self._actions = Scaling.join([key.scaling for key in actions], embodiment.horizon)
        self._relative = [(key, key.reference) for key in actions if key.reference]

    def read_state(self, state: Mapping[str, ArrayLike]) -> Array:
        """The raw state [history, total width] that the other methods take."""
        return _join(state, self._state_columns, len(self._embodiment.state_offsets), "state")

    def encode_state(self, raw: Array) -> Array:
        """float32 [history * the model's state width]."""
        padded = np.zeros((len(raw), self._state_width), dtype=np.float32)
        if self._embodiment.exclude_state:
            return padded.ravel()
        scaled = self._states.normalize(raw)
        if self._embodiment.clip_outliers:
            scaled = np.minimum(np.maximum(scaled, -self._states.bound), self._states.bound)
        blocks: list[Array] = []
        for key, span in zip(self._embodiment.state.values(), self._state_columns.values(), strict=True):
            blocks += [np.sin(raw[:, span]), np.cos(raw[:, span])] if key.sincos else [scaled[:, span]]
        encoded = np.concatenate(blocks, axis=1)
        padded[:, : encoded.shape[1]] = encoded
        return padded.ravel()

    def decode_actions(self, normalized: Array, raw_state: Array) -> Actions:
        rows, width = self._actions.centre.shape
        values = self._actions.restore(normalized[:rows, :width])
        for key, reference in self._relative:
            span, origin = self._action_columns[key.name], raw_state[-1, self._state_columns[reference]]
            values[:, span] = key.pose.absolute(values[:, span], origin) if key.pose else values[:, span] + origin
        return {name: values[:, span].astype(np.float32) for name, span in self._action_columns.items()}

    def encode_actions(self, actions: Mapping[str, Array], raw_state: Array) -> Array:
        """Absolute targets for a chunk's first steps, as the model would have predicted them now."""
        rows = max((len(np.atleast_2d(values)) for values in actions.values()), default=0)
        if rows > self._embodiment.horizon:
            raise InputError(f"the prefix has {rows} steps, but a chunk only {self._embodiment.horizon}")
        values = _join(actions, self._action_columns, rows, "prefix action")
        for key, reference in self._relative:
            span, origin = self._action_columns[key.name], raw_state[-1, self._state_columns[reference]]
            values[:, span] = key.pose.relative(values[:, span], origin) if key.pose else values[:, span] - origin
        scaled = self._actions.normalize(values)
        return np.clip(scaled, -1, 1) if self._embodiment.clip_outliers else scaled


def prefix_gain(prefix: Prefix, overlap: int) -> Array:
    """The share of each denoising update that the prefix's rows receive: none, then more and more."""
    if not 0 <= prefix.frozen <= overlap:
        raise InputError(f"cannot freeze {prefix.frozen} steps of a prefix that has {overlap}")
    if not 0 < prefix.ramp_rate < np.inf:
        raise InputError(f"the prefix's ramp rate must be positive, not {prefix.ramp_rate}")
    progress = np.maximum(np.arange(overlap) - prefix.frozen + 1, 0) / (overlap - prefix.frozen + 1)
    return np.expm1(-prefix.ramp_rate * progress) / np.expm1(-prefix.ramp_rate)
