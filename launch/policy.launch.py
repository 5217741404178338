"""Starts the policy node and, unless told otherwise, configures and activates it."""

from pathlib import Path

from launch.actions import DeclareLaunchArgument, EmitEvent, LogInfo, OpaqueFunction, RegisterEventHandler
from launch.conditions import IfCondition
from launch.events import matches_action
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import LifecycleNode
from launch_ros.event_handlers import OnStateTransition
from launch_ros.events.lifecycle import ChangeState
from launch_ros.parameter_descriptions import ParameterValue
from lifecycle_msgs.msg import Transition

from groot_thor_ros.control.tuning import NODE_NAME, read_tuning
from groot_thor_ros.core.files import read_yaml
from groot_thor_ros.ros import transport
from groot_thor_ros.share import share_folder
from launch import LaunchContext, LaunchDescription

ARGUMENTS = {
    "robot": ("", "The robot file. May be left out if params_file sets it."),
    "params_file": (str(share_folder() / "config" / "policy.yaml"), "The node's parameters."),
    "namespace": ("", "The node's namespace."),
    "use_sim_time": ("false", "Take the time from /clock."),
    "autostart": ("true", "Configure and activate the node. It moves nothing until it has an instruction."),
    "log_level": ("info", "debug, info, warn, error or fatal."),
}


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=start)])


def start(context: LaunchContext) -> list:
    given = {name: LaunchConfiguration(name).perform(context) for name in ARGUMENTS}
    autostart, use_sim_time = (IfCondition(given[name]).evaluate(context) for name in ("autostart", "use_sim_time"))
    node = LifecycleNode(
        package="groot_thor_ros",
        executable="policy_node",
        name=NODE_NAME,
        namespace=given["namespace"],
        parameters=[*parameters(given, autostart), {"use_sim_time": use_sim_time}],
        ros_arguments=["--log-level", f"{logger(given['namespace'])}:={given['log_level']}"],
        additional_env=transport.environment(),
        output="screen",
    )
    advice = [LogInfo(msg=text)] if (text := transport.advice()) else []
    return [*advice, node, *(bring_up(node) if autostart else [])]


def parameters(given: dict[str, str], autostart: bool) -> list:
    """ROS ignores a file that is missing or names another node, and `dry_run: true` with it. Here that is an error."""
    path = Path(given["params_file"]).expanduser()
    if not (read_tuning(path).robot or given["robot"]) and autostart:
        raise ValueError("give robot:=FILE; `groot_thor init` writes one")
    sources: list = [path]
    if given["namespace"]:  # A section under the bare name would match only outside a namespace.
        sources.append(read_yaml(path).get(NODE_NAME, {}).get("ros__parameters", {}))
    if given["robot"]:
        sources.append({"robot": str(Path(given["robot"]).expanduser().absolute())})
    return [source if source is path else literal(source) for source in sources if source]


def literal(values: dict) -> dict:
    """Text stays text: launch would parse it as YAML."""
    return {name: ParameterValue(each, value_type=str) if type(each) is str else each for name, each in values.items()}


def logger(namespace: str) -> str:
    return ".".join([*filter(None, namespace.split("/")), NODE_NAME])


def bring_up(node: LifecycleNode) -> list:
    """Once only: later transitions are the user's. A failure ends the launch, with status 1."""

    def change(transition: int) -> EmitEvent:
        return EmitEvent(event=ChangeState(lifecycle_node_matcher=matches_action(node), transition_id=transition))

    def after(step: str, goal: str, actions: list) -> RegisterEventHandler:
        def go_on(context: LaunchContext) -> list:
            if context.locals.event.goal_state != goal:
                raise RuntimeError(f"{step} {NODE_NAME} failed: its log above says why")
            return actions

        entities = [OpaqueFunction(function=go_on)]
        return RegisterEventHandler(
            OnStateTransition(target_lifecycle_node=node, start_state=step, entities=entities, handle_once=True)
        )

    return [
        after("configuring", "inactive", [change(Transition.TRANSITION_ACTIVATE)]),
        after("activating", "active", []),
        change(Transition.TRANSITION_CONFIGURE),
    ]
