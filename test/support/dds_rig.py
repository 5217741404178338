"""The real node, over real DDS, in lockstep with the simulated arm: /clock moves only when the node is done."""

import os
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PoseStamped, TransformStamped
from rclpy.action import ActionClient
from rclpy.executors import SingleThreadedExecutor, TimeoutException
from rclpy.lifecycle import TransitionCallbackReturn
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Bool, String
from std_srvs.srv import SetBool, Trigger
from support.controller import SECOND
from support.domain import DOMAIN
from support.rig import JOINTS, World, state_topic

from groot_thor_ros.control.robot_file import read_robot
from groot_thor_ros.robot.wiring import LATCHED, MESSAGE_TYPES
from groot_thor_ros.ros.interfaces import RunPolicy, interface, to_time
from groot_thor_ros.ros.node import PolicyNode
from groot_thor_ros.ros.reports import ActionChunk, PolicyStatus

SUCCESS = TransitionCallbackReturn.SUCCESS
PATIENCE = 60
CONTROLLER_STATE = "control_msgs/msg/JointTrajectoryControllerState"
needs_action = pytest.mark.skipif(not RunPolicy, reason="needs the built action")


@contextmanager
def ros_context():
    assert os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] == "LOCALHOST"
    context = rclpy.Context()
    rclpy.init(args=[], context=context, domain_id=DOMAIN, signal_handler_options=SignalHandlerOptions.NO)
    try:
        yield context
    finally:
        rclpy.shutdown(context=context)


def nanoseconds(stamp):
    return stamp.sec * SECOND + stamp.nanosec


def to_ros(message):
    """One of the rig's plain messages as rclpy's."""
    if hasattr(message, "buttons"):
        return Bool(data=message.data)
    if hasattr(message, "transforms"):
        return interface(MESSAGE_TYPES["tf"])(transforms=[_transform_to_ros(each) for each in message.transforms])
    if hasattr(message, "reference"):
        real = interface(CONTROLLER_STATE)(joint_names=message.joint_names)
        real.reference.positions = message.reference.positions
        real.reference.velocities = message.reference.velocities
        real.feedback.positions = message.feedback.positions
        real.speed_scaling_factor = float(message.speed_scaling_factor)
    elif hasattr(message, "position"):
        real = JointState(name=message.name, position=list(message.position))
    elif hasattr(message, "pose"):
        real = PoseStamped()
        for part in ("position", "orientation"):
            for axis, value in vars(getattr(message.pose, part)).items():
                setattr(getattr(real.pose, part), axis, float(value))
    else:
        real = Image(**{name: value for name, value in vars(message).items() if name != "header"})
    real.header.stamp = to_time(nanoseconds(message.header.stamp))
    real.header.frame_id = message.header.frame_id
    return real


def _transform_to_ros(message):
    real = TransformStamped(child_frame_id=message.child_frame_id)
    real.header.stamp = to_time(nanoseconds(message.header.stamp))
    real.header.frame_id = message.header.frame_id
    for part in ("translation", "rotation"):
        for axis, value in vars(getattr(message.transform, part)).items():
            setattr(getattr(real.transform, part), axis, float(value))
    return real


def from_ros(output, message):
    """A command as the arguments of `World.obey`."""
    if output.type == "joint_trajectory":
        points = message.points
        assert not any(point.effort for point in points)
        times = np.array([nanoseconds(point.time_from_start) for point in points])
        positions, velocities = (np.array([getattr(p, part) for p in points]) for part in ("positions", "velocities"))
        return positions, nanoseconds(message.header.stamp), times, velocities, message.joint_names
    if output.type == "float64_multi_array":
        return (np.array(message.data),)
    if output.type == "joint_state":
        assert message.name == list(output.joints) and not (message.position and message.velocity)
        return np.array(message.position or message.velocity), nanoseconds(message.header.stamp)
    if output.type == "twist":
        return (np.array([getattr(part, axis) for part in (message.linear, message.angular) for axis in "xyz"]),)
    assert message.header.frame_id == output.frame
    is_pose = output.type == "pose_stamped"
    parts = (
        (message.pose.position, message.pose.orientation) if is_pose else (message.twist.linear, message.twist.angular)
    )
    values = [getattr(part, axis) for part in parts for axis in "xyzw" if hasattr(part, axis)]
    return np.array(values), nanoseconds(message.header.stamp)


def simulated_node(context, path, policy, parameters, **node_options):
    """A node on simulated time, for the robot file at `path`."""
    parameters = {"robot": str(path), "use_sim_time": True, **parameters}
    return PolicyNode(
        lambda source, **options: policy,
        context=context,
        enable_rosout=False,
        parameter_overrides=[Parameter(name, value=value) for name, value in parameters.items()],
        **node_options,
    )


class GatedPolicy:
    """Each call blocks its thread until the rig lets it go."""

    def __init__(self, policy):
        self._policy = policy
        self.entered = threading.Semaphore(0)
        self.release = threading.Semaphore(0)

    def __getattr__(self, name):
        return getattr(self._policy, name)

    def act(self, observation, *, seed, prefix):
        self.entered.release()
        self.release.acquire()
        return self._policy.act(observation, seed=seed, prefix=prefix)


class RigGoal:
    """A goal of the RunPolicy action, as its client sees it. `wait` spins until a condition holds."""

    def __init__(self, client, wait, instruction="pick up the cube", **fields):
        self.feedback = []
        wait(client.server_is_ready)
        goal = RunPolicy.Goal(instruction=instruction, **fields)
        request = client.send_goal_async(goal, lambda message: self.feedback.append(message.feedback))
        wait(request.done)
        self.handle = request.result()
        self._answer = self.handle.get_result_async()
        self.has_ended = self._answer.done

    @property
    def status(self):
        return self._answer.result().status

    @property
    def result(self):
        return self._answer.result().result


class DdsRig(World):
    def __init__(
        self,
        context,
        path,
        policy=None,
        latency=0.03,
        reliable=True,
        stamped=True,
        publishes_state=False,
        joints=JOINTS,
        **parameters,
    ):
        super().__init__(read_robot(path), policy, latency, publishes_state, joints)
        self.gate = GatedPolicy(self.policy)
        self.stamped = stamped
        self.node = simulated_node(context, path, self.gate, parameters)
        self._other_nodes = []
        self.peer = peer = rclpy.create_node(
            "rig", context=context, start_parameter_services=False, enable_rosout=False
        )
        self.executor = SingleThreadedExecutor(context=context)
        self.executor.add_node(self.node)
        self.executor.add_node(peer)

        self.diagnostics = []
        self.statuses = []
        self.chunks = []
        peer.create_subscription(DiagnosticArray, "/diagnostics", lambda m: self.diagnostics.extend(m.status), 100)
        if PolicyStatus:
            peer.create_subscription(PolicyStatus, "/groot_policy/status", self.statuses.append, 100)
            peer.create_subscription(ActionChunk, "/groot_policy/action_chunk", self.chunks.append, 100)
        for output in self.robot.outputs.values():
            if not output.is_action:
                obey = lambda message, output=output: self.obey(output, *from_ros(output, message))  # noqa: E731
                peer.create_subscription(interface(output.interface), output.topic, obey, 10)
        qos = QoSProfile(depth=5, reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT)
        types = {topic: MESSAGE_TYPES[kind] for topic, kind in self.robot.inputs.items() if kind != LATCHED}
        if publishes_state:
            types |= {state_topic(self.robot.outputs[name]): CONTROLLER_STATE for name in self.controllers}
        if self.robot.enable:
            types[self.robot.enable.topic] = self.robot.enable.interface
        self.publishers = {topic: peer.create_publisher(interface(kind), topic, qos) for topic, kind in types.items()}
        self._clock = peer.create_publisher(Clock, "/clock", 10)
        self._instructions = peer.create_publisher(String, "/groot_policy/instruction", 10)
        self._reset = peer.create_client(Trigger, "/groot_policy/reset")
        self._finish = peer.create_client(SetBool, "/groot_policy/finish")
        self._judge = peer.create_client(SetBool, "/groot_policy/judge")
        self.action_clients = {}
        self._inferring_since = None
        self._show_time()

    def activate(self):
        assert self.node.trigger_configure() == SUCCESS, self.report["message"]
        assert self.node.trigger_activate() == SUCCESS, self.report["message"]
        listeners = [self._instructions, *self.publishers.values()]
        self.wait(lambda: all(publisher.get_subscription_count() for publisher in listeners))
        return self.run(0.1)

    def start(self):
        self.activate().instruct("pick up the cube")
        return self

    def add_node(self, path, policy, **node_options):
        """One more active node. /clock waits for its inferences, so they take no simulated time."""
        node = simulated_node(self.node.context, path, policy, {}, **node_options)
        self._other_nodes.append(node)
        self.executor.add_node(node)
        self._show_time()
        assert node.trigger_configure() == SUCCESS
        assert node.trigger_activate() == SUCCESS
        return node

    def remove_node(self, node):
        """Ends one that `add_node` made."""
        self._other_nodes.remove(node)
        node.close()
        self.executor.remove_node(node)
        node.destroy_node()

    def instruct(self, text):
        self._instructions.publish(String(data=text))
        self.settle()

    def reset(self):
        return self.call(self._reset, Trigger.Request())

    def send_goal(self, *arguments, node="groot_policy", **fields):
        if node not in self.action_clients:
            self.action_clients[node] = ActionClient(self.peer, RunPolicy, f"/{node}/run")
        goal = RigGoal(self.action_clients[node], self.wait, *arguments, **fields)
        self.settle()
        return goal

    def finish(self, success):
        return self.call(self._finish, SetBool.Request(data=success))

    def judge(self, success):
        return self.call(self._judge, SetBool.Request(data=success))

    def result_of(self, goal):
        """Runs until the robot has stopped, and waits for the result."""
        self.run_until(lambda: goal.has_ended() or self.node._session.loop.task is None)
        self.run_until(lambda: goal.has_ended() or self.node._session.loop.governor.is_at_rest(self.now))
        self.wait(goal.has_ended)
        return goal.result

    def call(self, client, request):
        self.wait(client.service_is_ready)
        future = client.call_async(request)
        self.wait(future.done)
        return future.result()

    @property
    def report(self):
        """The latest diagnostics, by key."""
        self.settle()
        return {entry.key: entry.value for entry in self.diagnostics[-1].values}

    def next_report(self):
        seen = len(self.diagnostics)
        self.wait(lambda: len(self.diagnostics) > seen)
        return self.report

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            self.executor.spin_once(timeout_sec=0.01)

    def settle(self):
        """Run every callback that is ready. Within a process, DDS has delivered a message when `publish` returns."""
        empty_rounds = 0
        while empty_rounds < 2:
            try:
                task, _, _ = self.executor.wait_for_ready_callbacks(timeout_sec=0)
            except TimeoutException:  # It ends every round, also one that found work.
                empty_rounds += 1
                continue
            empty_rounds = 0
            task()
            task.result()

    def deliver(self, topic, message):
        real = to_ros(message)
        if not self.stamped:
            real.header.stamp = to_time(0)
        self.publishers[topic].publish(real)

    def turn(self):
        self._show_time()
        for node in self._other_nodes:
            self._wait_for_inference(node)
        session = self.node._session
        job = session and session.loop.planner.job
        if job and self._inferring_since is None:
            self.wait(lambda: self.gate.entered.acquire(timeout=0.01) or session.loop.planner.job is not job)
            self._inferring_since = self._steps if session.loop.planner.job is job else None
        if job and self._inferring_since is not None and self._is_answered():
            self.policy.seconds = (session.loop.planner.clock.at(job.snapshot.stamp) - self.began) / SECOND
            self.policy.step = job.step
            self._inferring_since = None
            self.gate.release.release()
            self._wait_for_inference(self.node)

    def close(self):
        self.gate.release.release(1000)
        while self._other_nodes:
            self.remove_node(self._other_nodes[0])
        self.node.close()
        self.settle()
        self.executor.shutdown()
        self.node.destroy_node()
        for client in self.action_clients.values():
            client.destroy()
        self.peer.destroy_node()

    def _wait_for_inference(self, node):
        node._session.host.worker.submit(int).result(PATIENCE)
        self.settle()

    def _is_answered(self):
        # An answer that is due before the next step comes before that step's tick.
        return (self._steps - self._inferring_since + 1) * self.STEP > self.latency * SECOND

    def _show_time(self):
        nodes = [self.node, *self._other_nodes]
        self.wait(lambda: self._clock.get_subscription_count() >= len(nodes))
        self._clock.publish(Clock(clock=to_time(self.now)))
        self.wait(lambda: all(node.get_clock().now().nanoseconds == self.now for node in nodes))
        self.settle()
