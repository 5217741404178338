"""Every use of rclpy beyond its documented interface. `check_rclpy` tries them before anything moves.

Taking messages without the executor is the main one. A turn of the executor costs some ten times as much as a take,
and holds the interpreter lock that inference needs.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from threading import Lock
from typing import Any

from rclpy.action import ActionClient, ActionServer
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.lifecycle import LifecycleNode
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile
from rclpy.subscription import Subscription
from rclpy.topic_endpoint_info import TopicEndpointInfo
from std_msgs.msg import Empty

from groot_thor_ros.core.errors import BackendError

ARGUMENT_ERRORS = rclpy_implementation.RCLError, rclpy_implementation.UnknownROSArgsError
"""What `rclpy.init` raises for a command line or parameter file that it cannot read."""


class _Unserved(ReentrantCallbackGroup):
    """Keeps the executor from taking a subscription's messages."""

    def can_execute(self, entity: object) -> bool:
        return False


def subscribe(node: Node, message_class: Any, topic: str, qos: QoSProfile) -> Subscription:
    """A subscription whose messages wait until they are taken."""
    no_events = SubscriptionEventCallbacks(use_default_callbacks=False)
    return node.create_subscription(
        message_class, topic, lambda _: None, qos, callback_group=_Unserved(), event_callbacks=no_events
    )


def take(subscription: Subscription, raw: bool = False) -> list[tuple[Any, dict[str, Any]]]:
    """The waiting messages, oldest first, each with what the middleware knows of it. `raw` leaves them as bytes.

    It takes no more than the queue holds, so that a flood cannot keep a tick from ending.
    """
    with subscription.handle:
        take_one = partial(subscription.handle.take_message, subscription.msg_type, raw)
        return list(islice(iter(take_one, None), subscription.qos_profile.depth))


class MessageWaiter:
    """Lets a thread sleep until a subscription has a message."""

    def __init__(self, node: Node) -> None:
        self._wait_set = rclpy_implementation.WaitSet(1, 0, 0, 0, 0, 0, node.context.handle)

    def wait(self, subscription: Subscription, nanoseconds: int) -> None:
        with subscription.handle:
            self._wait_set.clear_entities()
            self._wait_set.add_subscription(subscription.handle)
            self._wait_set.wait(nanoseconds)


def parameter_overrides(node: Node) -> dict[str, Parameter]:
    """The parameters that the node was started with, declared or not."""
    return node._parameter_overrides


def refuse_impossible_transitions(node: LifecycleNode, on_refusal: Callable[[int], None]) -> None:
    """Asked for one by its number, such as a second activate, rclpy would raise out of the executor."""
    service = node._service_change_state
    change_state = service.callback

    def guarded(request: Any, response: Any) -> Any:
        try:
            return change_state(request, response)
        except rclpy_implementation.RCLError:
            on_refusal(request.transition.id)
            return response

    service.callback = guarded


def destroy_state_machine(node: LifecycleNode) -> None:
    """`destroy_node` leaves it, and with it the node and its lifecycle services, in the ROS graph."""
    node._state_machine.destroy_when_not_in_use()


class ThreadSafeActionClient(ActionClient):
    """rclpy notes a request only after sending it, and drops an answer that another thread takes before then."""

    def __init__(self, *arguments: Any) -> None:
        self.sending = Lock()
        """Hold it while sending a goal, or asking to cancel one."""
        super().__init__(*arguments)

    def take_data(self) -> Any:
        with self.sending:
            return super().take_data()


class DeferredActionServer(ActionServer):
    """A goal executes until it is given its result, with no callback that blocks a thread or polls meanwhile."""

    def __init__(self, node: Node, action_class: Any, name: str, on_goal: Callable, on_cancel: Callable) -> None:
        """`on_goal` gets the handle of each goal, which is accepted; `on_cancel` is rclpy's `cancel_callback`."""
        super().__init__(
            node, action_class, name, lambda _: None, handle_accepted_callback=on_goal, cancel_callback=on_cancel
        )

    def notify_execute(self, goal_handle: Any, execute_callback: Any) -> None:
        """A handle's `execute` calls it, and so does no more than set the goal's status."""

    def conclude(self, goal_handle: Any, callback: Callable[[Any], Any]) -> None:
        """Has the executor run an ordinary `execute_callback`, which sets the final status and returns the result.

        Set anywhere else, that status makes rclpy 7.1.9 send an empty result.
        """
        super().notify_execute(goal_handle, callback)


def action_endpoint(action: str, part: str) -> str:
    """The name of one of the hidden topics and services that make up an action."""
    return f"{action}/_action/{part}"


def feedback_class(action_class: Any) -> Any:
    """The message on an action's feedback topic, with the fields `goal_id` and `feedback`."""
    return action_class.Impl.FeedbackMessage


def participant_of(endpoint: TopicEndpointInfo) -> bytes:
    """The part of a DDS endpoint's id that all endpoints of one ROS context share."""
    return bytes(endpoint.endpoint_gid[:12])


def check_rclpy(node: Node) -> None:
    """Sends one message to this node, and takes it. Raises BackendError if this rclpy works differently."""
    publisher = node.create_publisher(Empty, "~/_self_test", 1)
    subscription = subscribe(node, Empty, "~/_self_test", QoSProfile(depth=1))
    try:
        parameter_overrides(node)
        waiter = MessageWaiter(node)
        for _ in range(100):
            publisher.publish(Empty())
            waiter.wait(subscription, 50_000_000)
            if taken := take(subscription, raw=True):
                break
        [(data, info)] = taken
        has_action_hooks = callable(ActionClient.take_data) and callable(ActionServer.notify_execute)
        if not (isinstance(data, bytes) and info["source_timestamp"] and has_action_hooks):
            raise ValueError("a message came without its bytes or its time")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BackendError(
            f"this rclpy or middleware differs from those of ROS 2 Jazzy and Kilted ({error!r}): use one of those"
        ) from None
    finally:
        node.destroy_subscription(subscription)
        node.destroy_publisher(publisher)
