"""The tuning table as ROS parameters."""

from collections.abc import Callable

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.node import Node
from rclpy.parameter import Parameter

from groot_thor_ros.control.tuning import RULES, Tuning
from groot_thor_ros.core.errors import InputError


class Parameters:
    """`check` may refuse new values with an InputError; `apply` gets those that were accepted."""

    def __init__(self, node: Node, check: Callable[[Tuning, list[str]], None], apply: Callable[[Tuning], None]) -> None:
        self._check, self._apply = check, apply
        self._tuning = Tuning()
        # A wrong value must fail configure with its reason; rclpy would raise here, or ignore a mistyped name.
        self._mistakes: dict[str, str] = {}
        for name, given in node._parameter_overrides.items():
            try:
                self._tuning = self._tuning.changed({name: given.value})
            except InputError as error:
                self._mistakes[name] = str(error)
        for name in RULES:
            node.declare_parameter(name, getattr(self._tuning, name), _describe(name), ignore_override=True)
        node.add_on_set_parameters_callback(self._on_set)
        node.add_post_set_parameters_callback(self._after_set)

    def tuning(self) -> Tuning:
        """Raises InputError if the node was started with a wrong parameter that has not been set anew."""
        if self._mistakes:
            raise InputError("; ".join(self._mistakes.values()))
        return self._tuning

    def _with(self, parameters: list[Parameter]) -> Tuning:
        return self._tuning.changed({parameter.name: parameter.value for parameter in parameters})

    def _on_set(self, parameters: list[Parameter]) -> SetParametersResult:
        try:
            tuning = self._with(parameters)
            self._check(tuning, [name for name in RULES if getattr(tuning, name) != getattr(self._tuning, name)])
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    def _after_set(self, parameters: list[Parameter]) -> None:
        self._tuning = self._with(parameters)
        for parameter in parameters:
            self._mistakes.pop(parameter.name, None)
        self._apply(self._tuning)


def _describe(name: str) -> ParameterDescriptor:
    rule, default = RULES[name], getattr(Tuning, name)
    constraints = [rule.allowed, "" if rule.live else "can be set only while the node is unconfigured"]
    descriptor = ParameterDescriptor(
        description=rule.meaning,
        additional_constraints="; ".join(filter(None, constraints)),
        dynamic_typing=rule.bounds is not None,  # So that 30 is as good as 30.0.
    )
    if rule.bounds and isinstance(default, float):
        low, high = map(float, rule.bounds)
        descriptor.floating_point_range = [FloatingPointRange(from_value=low, to_value=high)]
    elif rule.bounds:
        descriptor.integer_range = [IntegerRange(from_value=rule.bounds[0], to_value=rule.bounds[1], step=1)]
    return descriptor
