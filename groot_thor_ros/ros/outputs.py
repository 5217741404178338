"""Commands as messages and goals, on their way to the controllers."""

from array import array
from collections.abc import Callable
from typing import Any

from builtin_interfaces.msg import Time
from rclpy.action import ActionClient
from rclpy.duration import Duration
from rclpy.node import Node

from groot_thor_ros.control.drives import Command
from groot_thor_ros.control.problems import SECOND, Cause, Problem
from groot_thor_ros.control.robot import Output
from groot_thor_ros.ros.inputs import interface

DELIVERY_WAIT = Duration(seconds=0.5)


def to_time(stamp: int) -> Time:
    return Time(sec=stamp // SECOND, nanosec=stamp % SECOND)


class TopicOutput:
    """Reliable, with a depth of 1: a hold must arrive, and must not queue behind older commands."""

    def __init__(self, node: Node, output: Output) -> None:
        self.output, self._node = output, node
        self._message = interface(output.type)()
        self._fill = getattr(self, f"_fill_{output.type}")
        self._points: list[Any] = []
        self._publisher = node.create_publisher(type(self._message), output.topic, 1)

    def send(self, command: Command) -> None:
        self._fill(self._message, command)
        self._publisher.publish(self._message)

    def is_heard(self) -> bool:
        return self._publisher.get_subscription_count() > 0

    def flush(self) -> None:
        self._publisher.wait_for_all_acked(DELIVERY_WAIT)

    def close(self) -> None:
        self._node.destroy_publisher(self._publisher)

    def _fill_joint_trajectory(self, message: Any, command: Command) -> None:
        from trajectory_msgs.msg import JointTrajectoryPoint

        assert command.times is not None and command.velocities is not None
        # Building a point costs more than filling it, so they are kept.
        self._points += [JointTrajectoryPoint() for _ in range(len(command.times) - len(self._points))]
        rows = command.times.tolist(), command.values.tolist(), command.velocities.tolist()
        for point, time, positions, velocities in zip(self._points, *rows, strict=False):
            point.positions, point.velocities = array("d", positions), array("d", velocities)
            point.time_from_start.sec, point.time_from_start.nanosec = divmod(time, SECOND)
        message.joint_names, message.points = list(self.output.joints), self._points[: len(command.times)]
        # A zero stamp means "now" on any clock, so no controller can reject a hold as lying in the past.
        message.header.stamp = to_time(0 if command.hold else command.stamp)

    def _fill_float64_multi_array(self, message: Any, command: Command) -> None:
        message.data = array("d", command.values.tolist())

    def _fill_pose_stamped(self, message: Any, command: Command) -> None:
        message.header.stamp, message.header.frame_id = to_time(command.stamp), self.output.frame
        p, q = message.pose.position, message.pose.orientation
        p.x, p.y, p.z, q.x, q.y, q.z, q.w = command.values.tolist()

    def _fill_twist_stamped(self, message: Any, command: Command) -> None:
        message.header.stamp, message.header.frame_id = to_time(command.stamp), self.output.frame
        v, w = message.twist.linear, message.twist.angular
        v.x, v.y, v.z, w.x, w.y, w.z = command.values.tolist()


class GripperOutput:
    """Goals are sent once, so one that finds no server waits for it."""

    def __init__(self, node: Node, output: Output, report: Callable[[Problem], None]) -> None:
        self.output, self._report = output, report
        self._action = interface(output.type)
        self._client = ActionClient(node, self._action, output.topic)
        self._unsent: float | None = None

    def send(self, command: Command) -> None:
        self._unsent = float(command.values[0])
        self.retry()

    def is_heard(self) -> bool:
        return self._client.server_is_ready()

    def retry(self) -> None:
        if self._unsent is None or not self.is_heard():
            return
        goal, effort = self._action.Goal(), self.output.max_effort
        if self.output.type == "gripper_command":
            goal.command.position, goal.command.max_effort = self._unsent, float(effort or 0)
        else:
            goal.command.name, goal.command.position = list(self.output.joints), [self._unsent]
            goal.command.effort = [float(effort)] if effort else []
        self._unsent = None
        self._client.send_goal_async(goal).add_done_callback(self._on_answer)

    def withdraw(self) -> None:
        """A goal that has not left by the time of a stop never does."""
        self._unsent = None

    def close(self) -> None:
        self._client.destroy()

    def _on_answer(self, future: Any) -> None:
        if not future.result().accepted:
            self._report(Problem(Cause.GOAL_REJECTED, f"the gripper controller on {self.output.topic} rejected a goal"))
