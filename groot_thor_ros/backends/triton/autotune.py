"""Choosing the kernels' configurations by timing them where they run.

A kernel's time depends on its neighbours: they overlap it, share its caches and add up its partial
sums. So each candidate is timed in a CUDA graph of its whole stage, and the winners are kept on disk.
"""

import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from groot_thor_ros import __version__
from groot_thor_ros.backends.capture import graph_of, replay_seconds
from groot_thor_ros.backends.triton.launcher import Launcher, LaunchMode, Tunable
from groot_thor_ros.core.files import cache_file
from groot_thor_ros.model.inputs import Inputs
from groot_thor_ros.model.network import BoundNetwork

FINALISTS = 4
_TURNS = 3
_FIRST_ROUND = ("early_launch", "tile", "memory", "tma", "wait_in_loop", "prefetch", "lookahead")
_SECOND_ROUND = ("tile", "early_launch", "lookahead", "prefetch")
"""These settings depend most on the others, and so their finalists are timed again."""

StageCall = Callable[[], object]
StoredConfig = dict[str, str]
"""For each setting, the `repr` of the candidate that won."""

log = logging.getLogger(__name__)


class Autotuner:
    def __init__(self, launcher: Launcher, precision: str) -> None:
        self._launcher = launcher
        gpu = f"{launcher.gpu.name} x{launcher.gpu.processors}"
        self._path = cache_file(f"{gpu} {precision} triton {triton.__version__} {__version__}.json")

    def tune(self, network: BoundNetwork, inputs: Inputs) -> None:
        """Configure every kernel that the network launches on such inputs, and leave them compiled."""
        with self._mode("trace"):
            stages = network.stage_calls(inputs)
        stored = self._read()
        pending = {}
        for name, stage in stages.items():
            if untuned := self._untuned(stage, stored):
                pending[name] = untuned
        for number, (name, tunables) in enumerate(pending.items(), 1):
            log.info("autotuning the %s kernels for this GPU, once (%d of %d)", name, number, len(pending))
            with self._compiling():
                network(inputs)
            # The stages before it really run, since leftovers in memory may be zeros, which are faster.
            self._search(network.stage_calls(inputs)[name], tunables)
            self._write({key: _stored(tunable) for key, tunable in tunables.items()})
        with self._compiling():
            network(inputs)

    def _untuned(self, stage: StageCall, stored: Mapping[str, StoredConfig]) -> dict[str, Tunable]:
        """Those of a stage's tunables that have a choice to make, which the cache cannot make for them."""
        self._launcher.used.clear()
        with self._mode("trace"):
            stage()
        untuned = {}
        for key, tunable in self._launcher.used.items():
            has_choice = any(len(candidates) > 1 for candidates in tunable.space.values())
            if has_choice and not tunable.tuned and not _restore(tunable, stored.get(key, {})):
                untuned[key] = tunable
            tunable.tuned = True
        return untuned

    def _search(self, stage: StageCall, tunables: Mapping[str, Tunable]) -> None:
        """One setting at a time, with the others at their best so far."""
        pool = torch.cuda.graph_pool_handle()
        stage()
        pool_holder = graph_of(stage, pool)  # A pool lives only as long as one of its graphs.
        for setting in _FIRST_ROUND + _SECOND_ROUND:
            deciding = {key: each for key, each in tunables.items() if len(each.space.get(setting, ())) > 1}
            self._compile_candidates(stage, list(deciding.values()), setting)
            for key, tunable in deciding.items():
                seconds = _time_candidates(stage, pool, tunable, setting)
                for candidate, duration in seconds.items():
                    log.debug("%s: %s %s takes %.1f us", key, setting, candidate, duration * 1e6)
                tunable.space[setting] = sorted(seconds, key=seconds.__getitem__)[:FINALISTS]
                tunable.config[setting] = tunable.space[setting][0]
        del pool_holder

    def _compile_candidates(self, stage: StageCall, tunables: list[Tunable], setting: str) -> None:
        before = [tunable.config[setting] for tunable in tunables]
        with self._compiling():
            for index in range(max((len(tunable.space[setting]) for tunable in tunables), default=0)):
                for tunable in tunables:
                    candidates = tunable.space[setting]
                    tunable.config[setting] = candidates[index % len(candidates)]
                stage()
        for tunable, value in zip(tunables, before, strict=True):
            tunable.config[setting] = value

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Kernels that are launched meanwhile do not run, but are compiled on all cores.

        One that cannot be compiled raises its error when it first runs. If that happened here, Triton would
        stay in this mode, and refuse every later attempt with a message about the mode.
        """
        with (
            ThreadPoolExecutor(os.cpu_count()) as threads,
            triton.AsyncCompileMode(threads, ignore_errors=True),
            self._mode("compile"),
        ):
            yield

    @contextmanager
    def _mode(self, mode: LaunchMode) -> Iterator[None]:
        self._launcher.mode = mode
        try:
            yield
        finally:
            self._launcher.mode = "run"

    def _read(self) -> dict[str, StoredConfig]:
        try:
            return {key: dict(config) for key, config in dict(json.loads(self._path.read_text())).items()}
        except (OSError, ValueError, TypeError):
            return {}  # A missing or damaged cache only costs the time to tune again.

    def _write(self, winners: dict[str, StoredConfig]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(self._read() | winners, indent=1))
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot keep the tuning in %s (%s): it will run again next time", self._path, error.strerror)


def _time_candidates(stage: StageCall, pool: Any, tunable: Tunable, setting: str) -> dict[Any, float]:
    """The stage's seconds with each candidate, or infinity for one that does not fit on the GPU.

    Other work on the GPU only adds time, and comes in bursts. So the candidates take turns, and the shortest counts.
    """
    graphs = {}
    for candidate in tunable.space[setting]:
        tunable.config[setting] = candidate
        with suppress(OutOfResources):
            graphs[candidate] = graph_of(stage, pool)
    seconds = dict.fromkeys(tunable.space[setting], math.inf)
    for _ in range(_TURNS):
        for candidate, graph in graphs.items():
            seconds[candidate] = min(seconds[candidate], *replay_seconds(graph, repeats=2))
    return seconds


def _stored(tunable: Tunable) -> StoredConfig:
    return {setting: repr(value) for setting, value in tunable.config.items()}


def _restore(tunable: Tunable, stored: StoredConfig) -> bool:
    """Adopt a stored configuration, if all of its values are still among the candidates."""
    config = {}
    for setting, candidates in tunable.space.items():
        by_text = {repr(candidate): candidate for candidate in candidates}
        if stored.get(setting) not in by_text:
            return False
        config[setting] = by_text[stored[setting]]
    tunable.config.update(config)
    return True
