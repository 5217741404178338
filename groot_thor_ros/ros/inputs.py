"""Sensor subscriptions that are read once a tick instead of through the executor.

A turn of rclpy's executor costs some ten times as much as taking a message, and holds the interpreter
lock that inference needs. Frames that a newer one has replaced are never deserialised at all.
"""

import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from std_msgs.msg import String

from groot_thor_ros.control.robot import MESSAGE_TYPES, Robot
from groot_thor_ros.core.embodiment import Embodiment
from groot_thor_ros.core.errors import InputError

STATE_DEPTH = 256
"""Deep enough that a fast publisher does not push a slow one's joints out between two ticks."""
HISTORY_DEPTH = 16
DESCRIPTION_WAIT = 10.0


def interface(kind: str) -> Any:
    """The message or action class for a key of `MESSAGE_TYPES`."""
    package, group, name = MESSAGE_TYPES[kind].split("/")
    try:
        return getattr(import_module(f"{package}.{group}"), name)
    except (ImportError, AttributeError):
        apt_name = f"ros-jazzy-{package.replace('_', '-')}"
        raise InputError(f"type {kind} needs {MESSAGE_TYPES[kind]}: install {apt_name}") from None


class _Unserved(ReentrantCallbackGroup):
    def can_execute(self, entity: object) -> bool:
        return False


def _subscribe(node: Node, kind: Any, topic: str, qos: QoSProfile) -> Subscription:
    events = SubscriptionEventCallbacks(use_default_callbacks=False)
    return node.create_subscription(
        kind, topic, lambda _: None, qos, callback_group=_Unserved(), event_callbacks=events
    )


def _take(subscription: Subscription) -> Iterator[Any]:
    """What is queued, oldest first; bounded, so that no flood can keep the tick from ending."""
    take, kind = subscription.handle.take_message, subscription.msg_type
    for _ in range(subscription.qos_profile.depth):
        if (taken := take(kind, False)) is None:
            return
        yield taken[0]


def wait_for_description(node: Node, interrupted: Callable[[], bool]) -> str:
    """The URDF that robot_state_publisher keeps on robot_description."""
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    subscription = _subscribe(node, String, "robot_description", latched)
    try:
        deadline = time.monotonic() + DESCRIPTION_WAIT
        while time.monotonic() < deadline and not interrupted():
            for message in _take(subscription):
                return message.data
            time.sleep(0.01)
        raise InputError(
            f"the limits are to come from the URDF, but nothing came on {subscription.topic_name} in "
            f"{DESCRIPTION_WAIT:g} s: start robot_state_publisher, or set the parameter robot_description"
        )
    finally:
        node.destroy_subscription(subscription)


class Inputs:
    def __init__(self, node: Node, robot: Robot, embodiment: Embodiment) -> None:
        self._node = node
        self._cameras = {camera.topic for camera in robot.cameras.values()}
        frames = HISTORY_DEPTH if len(embodiment.frame_offsets) > 1 else 1
        self._subscriptions: dict[str, Subscription] = {}
        for topic, kind in robot.inputs.items():
            depth = frames if topic in self._cameras else STATE_DEPTH
            qos = QoSProfile(depth=depth, reliability=ReliabilityPolicy.BEST_EFFORT)
            self._subscriptions[topic] = _subscribe(node, interface(kind), topic, qos)

    def take(self) -> list[tuple[str, Any]]:
        """All that has arrived, by the robot file's name for its topic."""
        return [(topic, message) for topic, each in self._subscriptions.items() for message in _take(each)]

    def match_publishers(self) -> None:
        """Best effort hears every publisher, but loses a whole image with any fragment: be reliable where all are."""
        for topic in self._cameras:
            old = self._subscriptions[topic]
            offered = {each.qos_profile.reliability for each in self._node.get_publishers_info_by_topic(old.topic_name)}
            wanted = (
                ReliabilityPolicy.RELIABLE if offered == {ReliabilityPolicy.RELIABLE} else ReliabilityPolicy.BEST_EFFORT
            )
            if offered and wanted != old.qos_profile.reliability:
                qos = QoSProfile(depth=old.qos_profile.depth, reliability=wanted)
                self._subscriptions[topic] = _subscribe(self._node, old.msg_type, topic, qos)
                self._node.destroy_subscription(old)

    def close(self) -> None:
        for subscription in self._subscriptions.values():
            self._node.destroy_subscription(subscription)
