"""Judging a model against the float32 reference, and saying what is to blame when it fails."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from groot_thor_ros.bundle.progress import each, phase
from groot_thor_ros.bundle.reference import Reference
from groot_thor_ros.core.types import Array, Observation, Request
from groot_thor_ros.quant.accuracy import TAIL, Accuracy, compare
from groot_thor_ros.quant.apply import converted
from groot_thor_ros.quant.calibration import Calibration
from groot_thor_ros.quant.recipe import Plan, Recipe
from groot_thor_ros.quant.search import search
from groot_thor_ros.quant.sensitivity import FRAMES, sensitivity

SEARCH_MARGIN = 0.85
"""A real back end rounds otherwise than the simulation does, so the search stays this far within the limit."""
_BLAMED = 5

log = logging.getLogger(__name__)


class Rejected(Exception):
    """The bundle failed verification. `blame` gives layers, worst first, with their shares of the squared error."""

    def __init__(self, message: str, accuracy: Accuracy, blame: dict[str, float]) -> None:
        super().__init__(message)
        self.accuracy, self.blame = accuracy, blame


@dataclass(frozen=True)
class Gate:
    reference: Reference
    calibration: Calibration
    observations: Sequence[Observation]
    """Held out from calibration, as are their `requests` and the reference's `expected` actions for them."""
    requests: Sequence[Request]
    expected: Array
    tuning: Sequence[Request]
    """What the layers are ranked on."""
    max_error: float

    def measure(self, actions: Array) -> Accuracy:
        return compare(self.reference.policy, self.observations, self.expected, actions)

    def record(self, accuracy: Accuracy) -> dict[str, Any]:
        """For the manifest."""
        return {"passed": accuracy.passes(self.max_error), **asdict(accuracy)}

    def simulate(self, plan: Plan) -> Accuracy:
        return self.measure(self.reference.simulate(plan, self.calibration, self.requests))

    def judge_simulated(self, plan: Plan, strict: bool) -> Accuracy:
        accuracy = self.simulate(plan)
        if not accuracy.passes(self.max_error):
            if strict:
                raise self.rejection(plan, accuracy, [])
            log.warning("engines built from these graphs would fail verification: %s", self._verdict(accuracy))
        return accuracy

    def search(self, formats: Collection[str]) -> Recipe:
        def passes() -> bool:
            return self.measure(self.reference.run(self.requests)).passes(SEARCH_MARGIN * self.max_error)

        with phase("searching for the fewest weight bytes that pass"):
            return search(self.reference.network, self.calibration, self._ranking_requests(), formats, passes)

    def rejection(self, plan: Plan, accuracy: Accuracy, faults: Sequence[str]) -> Rejected:
        if faults:
            more = f"; and {len(faults) - _BLAMED} more" if len(faults) > _BLAMED else ""
            listed = "; ".join(faults[:_BLAMED])
            return Rejected(f"TensorRT did not keep the precision asked for: {listed}{more}", accuracy, {})
        verdict, rounded = self._verdict(accuracy), {name: c for name, c in plan.items() if c.format != "fp32"}
        with phase("finding the layers to blame"):
            simulated = self.simulate(plan)
            if not rounded or (simulated.finite and simulated.worst.error < accuracy.worst.error / 3):
                cause = f"In simulation {simulated.worst}, so the back end is to blame, not the recipe"
                return Rejected(f"{verdict}. {cause}", accuracy, {})
            network = self.reference.network
            errors = sensitivity(network, converted(network, rounded, self.calibration), each(self._ranking_requests()))
        total = sum(errors.values()) or 1
        blame = {name: errors[name] / total for name in sorted(errors, key=lambda name: -errors[name])[:_BLAMED]}
        layers = ", ".join(f"{name} ({plan[name].format}, {share:.0%})" for name, share in blame.items())
        advice = "Give them a finer format in a recipe file, or use --precision auto"
        return Rejected(f"{verdict}. Most to blame: {layers}. {advice}", accuracy, blame)

    def _ranking_requests(self) -> Sequence[Request]:
        return self.tuning[:: -(-len(self.tuning) // FRAMES)]

    def _verdict(self, accuracy: Accuracy) -> str:
        if not accuracy.finite:
            return "some actions are not finite"
        limit = f"{100 * self.max_error:g}%"
        limits = limit if accuracy.worst.flips is not None else f"{limit} and {100 * TAIL * self.max_error:g}%"
        return f"{accuracy.worst}, against a limit of {limits}"
