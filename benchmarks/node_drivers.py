"""Puts a world on the topics of a robot file in real time, as a robot's drivers would."""

import array
from collections.abc import Callable
from typing import Protocol

from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image, JointState
from trajectory_msgs.msg import JointTrajectory

from groot_thor_ros.control.robot import Robot
from groot_thor_ros.core.types import Array, Size
from groot_thor_ros.demo.follower import Follower


class World(Protocol):
    joints: tuple[str, ...]

    def positions(self) -> Array:
        """[joints], in radians."""

    def step(self, targets: Array, seconds: float) -> None:
        """Let that much time pass while the joints are driven toward `targets`."""

    def render(self, camera: str, size: Size) -> Array:
        """RGB uint8 [height, width, 3]."""


def publish_cameras(node: Node, robot: Robot, world: World, rate_hz: float) -> None:
    publishers = {
        camera: node.create_publisher(Image, camera.topic, qos_profile_sensor_data) for camera in robot.cameras.values()
    }

    def publish() -> None:
        for camera, publisher in publishers.items():
            width, height = camera.size
            message = Image(width=width, height=height, step=3 * width, encoding="rgb8")
            message.header.stamp = node.get_clock().now().to_msg()
            message.data = array.array("B", world.render(camera.key, camera.size).tobytes())
            publisher.publish(message)

    node.create_timer(1 / rate_hz, publish)


def drive_joints(
    node: Node, robot: Robot, world: World, rate_hz: float, on_trajectory: Callable[[float, Array], None]
) -> None:
    """Steps the world and publishes its joints. `on_trajectory` gets the time of arrival and [points, joints]."""
    [state_topic], [output] = {state.topic for state in robot.state.values()}, robot.outputs.values()
    publisher = node.create_publisher(JointState, state_topic, qos_profile_sensor_data)
    follower, message, clock = (
        Follower(world.joints, world.positions()),
        JointState(name=list(world.joints)),
        node.get_clock(),
    )
    stepped = clock.now().nanoseconds / 1e9

    def step() -> None:
        nonlocal stepped
        now = clock.now()
        last, stepped = stepped, now.nanoseconds / 1e9
        world.step(follower.at(stepped), stepped - last)
        message.header.stamp, message.position = now.to_msg(), world.positions().tolist()
        publisher.publish(message)

    def follow(trajectory: JointTrajectory) -> None:
        now = clock.now().nanoseconds / 1e9
        on_trajectory(now, follower.receive(now, trajectory))

    node.create_timer(1 / rate_hz, step)
    node.create_subscription(JointTrajectory, output.topic, follow, 10)
