"""A policy whose answers are known. It needs no torch."""

from types import SimpleNamespace

import numpy as np

from groot_thor_ros.core.errors import InputError


def wave(seconds):
    """A motion that is well within ARM's limits: [times] to [times, 6]."""
    return 0.6 * np.sin(np.outer(seconds, [2.0, 1.7, 1.4, 1.1, 0.8, 1.0]))


class ScriptedPolicy:
    """Answers with `script(seconds of each step)`, [steps, total width], counted from the test's start."""

    supports_prefix = True
    backend = SimpleNamespace(name="scripted", precision="fp64")

    def __init__(self, embodiment, script=wave):
        self.embodiment, self.script = embodiment, script
        self.seconds, self.step = 0.0, 1 / 30
        self.calls, self.error, self.closed = [], None, False

    def act(self, observation, *, seed, prefix):
        self.calls.append(SimpleNamespace(observation=observation, seed=seed, prefix=prefix))
        if self.error:
            raise self.error
        widths = [key.width for key in self.embodiment.actions.values()]
        values = self.script(self.seconds + np.arange(self.embodiment.horizon) * self.step)
        values = np.broadcast_to(values, (self.embodiment.horizon, sum(widths))).astype(np.float32)
        return dict(zip(self.embodiment.actions, np.split(values, np.cumsum(widths)[:-1], axis=1), strict=True))

    def check_instruction(self, instruction):
        if len(instruction) > 100:
            raise InputError("the instruction is too long")

    def warm_up(self, sizes):
        return 0.0

    def close(self):
        self.closed = True


class RelativePolicy(ScriptedPolicy):
    """Asks for a velocity from wherever the robot is measured, as GR00T's relative actions do."""

    def __init__(self, embodiment, velocity):
        super().__init__(embodiment)
        self.velocity = np.array(velocity, dtype=float)

    def act(self, observation, *, seed, prefix):
        state = np.concatenate([values[-1] for values in observation.state.values()])
        self.script = lambda seconds: state + np.outer(seconds - seconds[0], self.velocity)
        return super().act(observation, seed=seed, prefix=prefix)
