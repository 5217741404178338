"""Starts the policy node and, unless told otherwise, configures and activates it."""

from launch.actions import DeclareLaunchArgument, EmitEvent, LogInfo, OpaqueFunction, RegisterEventHandler
from launch.conditions import IfCondition
from launch.event_handlers import OnProcessExit
from launch.events import matches_action
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import LifecycleNode
from launch_ros.event_handlers import OnStateTransition
from launch_ros.events.lifecycle import ChangeState
from launch_ros.parameter_descriptions import ParameterValue
from launch_ros.utilities import prefix_namespace
from lifecycle_msgs.msg import Transition

from groot_thor_ros.control.tuning import NODE_NAME, read_parameters
from groot_thor_ros.core.files import user_path
from groot_thor_ros.ros import transport
from groot_thor_ros.ros.launching import refuse_strays
from groot_thor_ros.share import share_folder
from launch import LaunchContext, LaunchDescription

ARGUMENTS = {
    "robot": ("", "The robot file. May be left out if params_file sets it."),
    "params_file": (str(share_folder() / "config" / "policy.yaml"), "The node's parameters."),
    "namespace": ("", "The node's namespace."),
    "dry_run": ("false", "Command nothing, whatever params_file says."),
    "use_sim_time": ("false", "Take the time from /clock, whatever params_file says."),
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
    refuse_strays(__file__, context.argv, ARGUMENTS)
    given = {name: LaunchConfiguration(name).perform(context) for name in ARGUMENTS}
    autostart = IfCondition(given["autostart"]).evaluate(context)
    # A file that includes this one may have pushed a namespace.
    namespace = prefix_namespace(context.launch_configurations.get("ros_namespace"), given["namespace"] or None) or ""
    values = parameters(given, namespace, context)
    if autostart and not values.get("robot"):
        raise ValueError("give robot:=FILE; `groot_thor init` writes one")
    logger = ".".join([*filter(None, namespace.split("/")), NODE_NAME])
    node = LifecycleNode(
        package="groot_thor_ros",
        executable="policy_node",
        name=NODE_NAME,
        namespace=given["namespace"],
        parameters=[literal(values)],
        ros_arguments=["--log-level", f"{logger}:={given['log_level']}"],
        additional_env=transport.environment(),
        output="screen",
    )
    advice = [LogInfo(msg=text)] if (text := transport.advice()) else []
    return [*advice, node, *(bring_up(node) if autostart else [])]


def parameters(given: dict[str, str], namespace: str, context: LaunchContext) -> dict:
    """ROS would ignore a file that is missing or names another node, and `dry_run: true` with it, so it gets values."""
    values = read_parameters(user_path(given["params_file"]), namespace)
    values |= {name: True for name in ("dry_run", "use_sim_time") if IfCondition(given[name]).evaluate(context)}
    if given["robot"]:
        values["robot"] = str(user_path(given["robot"]).absolute())
    return values


def literal(values: dict) -> dict:
    """Text stays text: launch would parse it as YAML."""
    return {name: ParameterValue(each, value_type=str) if type(each) is str else each for name, each in values.items()}


def bring_up(node: LifecycleNode) -> list:
    """Once only: later transitions are the user's. A failure ends the launch, with status 1."""
    reached = set()

    def change(transition: int) -> EmitEvent:
        return EmitEvent(event=ChangeState(lifecycle_node_matcher=matches_action(node), transition_id=transition))

    def after(step: str, goal: str, actions: list) -> RegisterEventHandler:
        def go_on(context: LaunchContext) -> list:
            if context.locals.event.goal_state != goal:
                raise RuntimeError(f"{step} {NODE_NAME} failed: its log above says why")
            reached.add(goal)
            return actions

        entities = [OpaqueFunction(function=go_on)]
        return RegisterEventHandler(
            OnStateTransition(target_lifecycle_node=node, start_state=step, entities=entities, handle_once=True)
        )

    def ended(event, context: LaunchContext) -> None:
        """Launch would wait for ever for its services. A later end must not take a robot's controllers along."""
        if "active" not in reached and not context.is_shutdown:
            raise RuntimeError(f"{NODE_NAME} ended before it was active: its log above says why")

    return [
        RegisterEventHandler(OnProcessExit(target_action=node, on_exit=ended)),
        after("configuring", "inactive", [change(Transition.TRANSITION_ACTIVATE)]),
        after("activating", "active", []),
        change(Transition.TRANSITION_CONFIGURE),
    ]
