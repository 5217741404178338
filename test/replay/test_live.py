"""One bag through the real node over DDS, and through `replay`."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest

pytest.importorskip("rclpy")
pytest.importorskip("groot_thor_ros.msg")

import rclpy
from groot_thor_ros.msg import ActionChunk
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rosbags.highlevel import AnyReader
from support.dds_rig import PATIENCE, SUCCESS, ros_context
from support.domain import DOMAIN
from support.recordings import (
    CAMERAS,
    COMMANDS,
    START,
    bag_writer,
    number_in,
    read_bag,
    seconds_of,
    write_bag,
    write_robot,
)
from trajectory_msgs.msg import JointTrajectory

from groot_thor_ros.checkpoint.policy import Policy
from groot_thor_ros.control.outputs.spline import PAST_PIECES
from groot_thor_ros.control.robot_file import read_robot
from groot_thor_ros.core.messages import ACTION_CHUNK, nanoseconds, ros2_types
from groot_thor_ros.data.bag import open_bags
from groot_thor_ros.data.inputs import BagInputs
from groot_thor_ros.replay.player import BagPlayer
from groot_thor_ros.ros.node import PolicyNode

TICK = 40_000_000


class Rig:
    """The node and a peer in this process."""

    def __init__(self, stack, robot, namespace="/", remaps=(), **parameters):
        context = stack.enter_context(ros_context())
        parameters = {"robot": str(robot), "use_sim_time": True, "inference_timeout": 60.0, **parameters}
        self.node = PolicyNode(
            context=context,
            namespace=namespace,
            cli_args=["--ros-args", *(word for topic in remaps for word in ("-r", f"{topic}:={namespace}{topic}"))],
            parameter_overrides=[Parameter(name, value=value) for name, value in parameters.items()],
        )
        self.peer = rclpy.create_node("peer", context=context, namespace=namespace)
        self.executor = SingleThreadedExecutor(context=context)
        for node in (self.node, self.peer):
            self.executor.add_node(node)
            stack.callback(node.destroy_node)
        stack.callback(self.executor.shutdown)
        stack.callback(self.node.close)

    def listen(self, kind, topic, **options):
        heard = []
        self.peer.create_subscription(kind, topic, heard.append, 1000, **options)
        return heard

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            self.executor.spin_once(timeout_sec=0.01)


def test_the_node_and_replay_give_the_same_chunks_and_commands(replay, bag, robot, tmp_path):
    """The clock moves a tick at a time, once the node has answered, so both see the same observations."""
    with ExitStack() as stack:
        rig, wiring = Rig(stack, robot, tracking_timeout=0.0), read_robot(robot)
        chunks, commands = rig.listen(ActionChunk, "/groot_policy/action_chunk"), rig.listen(JointTrajectory, COMMANDS)
        inputs = BagInputs(stack.enter_context(open_bags(bag)).bags[0], wiring)
        player, now = BagPlayer(rig.peer, wiring, inputs), inputs.bag.start
        assert rig.node.trigger_configure() == SUCCESS
        loop = rig.node._session.loop
        loop.expect_latency(0)  # On this clock, inference takes no time.
        rig.wait(player.is_heard)
        player.set_clock(now)
        rig.wait(lambda: rig.node.get_clock().now().nanoseconds == now)
        assert rig.node.trigger_activate() == SUCCESS
        rig.wait(player.is_heard)
        for message in inputs.messages():
            if message.time > now + TICK:
                rig.wait(lambda: loop.instruction)
                player.set_clock(now := now + TICK)
                rig.wait(lambda: len(chunks) == len(commands) == (now - inputs.bag.start) // TICK)
            player.publish(message)

    result = replay(bag, "--robot", robot, "--output-bag", tmp_path / "out")
    replayed = read_bag(tmp_path / "out")
    assert result["inferences"] == len(chunks) == 24 and all(len(chunk.prefix) for chunk in chunks[1:])
    for live, ours in zip(chunks, replayed["/replay/chunk"], strict=True):
        assert seconds_of(live) == seconds_of(ours)
        np.testing.assert_allclose(np.ravel([point.positions for point in ours.points]) * 1.5, live.values, atol=1e-6)
    for live, ours in zip(commands, replayed["/replay/commanded/arm"], strict=True):
        np.testing.assert_allclose(ours.position, live.points[PAST_PIECES].positions, atol=1e-6)


@pytest.fixture(scope="module")
def live_run(robot, tmp_path_factory):
    """The player's process feeds the node at its own pace. Gives the bag, the chunks' bytes, and its topics."""
    bag = write_bag(tmp_path_factory.mktemp("live") / "bag", seconds=1.5, commands=True)
    with ExitStack() as stack:
        patient = {"camera_timeout": 10.0, "state_timeout": 10.0, "dry_run": True}
        rig = Rig(stack, robot, "/replay", ["/clock", *read_robot(robot).inputs], **patient)
        chunks = rig.listen(ActionChunk, "groot_policy/action_chunk", raw=True)
        words = ["--ros-args", "-p", f"bag:={bag}", "-p", f"robot:={robot}", "-p", "rate:=0.5"]
        player = subprocess.Popen(
            [sys.executable, "-m", "groot_thor_ros.replay.player", *words],
            env=os.environ | {"ROS_DOMAIN_ID": str(DOMAIN)},
        )
        stack.callback(player.kill)
        assert rig.node.trigger_configure() == SUCCESS
        assert rig.node.trigger_activate() == SUCCESS
        rig.wait(lambda: chunks and ("bag_player", "/replay") in rig.peer.get_node_names_and_namespaces())
        played = dict(rig.peer.get_publisher_names_and_types_by_node("bag_player", "/replay"))
        rig.wait(lambda: player.poll() is not None)
    assert player.returncode == 0 and len(chunks) >= 3
    return bag, chunks, played


def with_chunks(bag, chunks, path):
    """As a recorder would have written the run."""
    with AnyReader([bag]) as reader, bag_writer(path) as writer:
        for connection, logged, data in reader.messages():
            writer.write(connection.topic, logged, data, connection.msgtype)
        for data in chunks:
            tick = writer.store.deserialize_cdr(data, ACTION_CHUNK).tick
            writer.write("/groot_policy/action_chunk", tick.sec * 10**9 + tick.nanosec + 10**7, data, ACTION_CHUNK)
    return path


def test_the_player_stays_in_its_namespace_and_plays_no_commands(live_run):
    outside = {topic for topic in live_run[2] if not topic.startswith("/replay/")}
    assert outside <= {"/rosout", "/parameter_events"} and "/replay/joint_states" in live_run[2]
    assert not any("joint_trajectory" in topic for topic in live_run[2])


def test_a_bag_of_a_live_run_replays_to_the_same_actions(replay, live_run, robot, tmp_path):
    bag, chunks, _ = live_run
    result = replay(with_chunks(bag, chunks, tmp_path / "run"), "--robot", robot, "--max-error", 1e-6)
    assert (result["inferences"], result["check"]["of"], result["notes"]) == (len(chunks), "live_run", [])
    assert result["live_run"]["worst"] < 1e-5


@pytest.mark.parametrize("stream", ["h264", "h265"])
def test_the_node_decodes_video_and_shows_nothing_between_a_loss_and_a_key_frame(
    replay, tiny_checkpoint, tmp_path, monkeypatch, stream
):
    """Six packets come in a burst before each tick. Number 14 is lost, and 24 is the next key frame."""
    lose = lambda topic, seconds, message: None if topic == CAMERAS["front"] and round(seconds * 30) == 14 else message  # noqa: E731
    bag = write_bag(tmp_path / "bag", seconds=1.5, encoding=stream, edit=lose)
    robot = write_robot(tmp_path / "robot.yaml", tiny_checkpoint, scale=1.5, camera=", type: compressed_image")
    seen, act = [], Policy.act
    with ExitStack() as stack:
        rig, wiring = Rig(stack, robot, dry_run=True, rate_hz=5.0), read_robot(robot)
        chunks = rig.listen(ActionChunk, "/groot_policy/action_chunk", raw=True)
        inputs = BagInputs(stack.enter_context(open_bags(bag)).bags[0], wiring)
        player, now = BagPlayer(rig.peer, wiring, inputs), inputs.bag.start
        assert rig.node.trigger_configure() == SUCCESS
        rig.wait(player.is_heard)
        player.set_clock(now)
        rig.wait(lambda: rig.node.get_clock().now().nanoseconds == now)
        assert rig.node.trigger_activate() == SUCCESS
        rig.wait(player.is_heard)
        monkeypatch.setattr(Policy, "act", lambda self, given, **k: seen.append(given) or act(self, given, **k))
        for message in inputs.messages():
            if message.time > now + 5 * TICK:
                rig.wait(lambda: rig.node._session.loop.instruction)
                time.sleep(0.05)
                player.set_clock(now := now + 5 * TICK)
                rig.wait(lambda: len(chunks) == (now - inputs.bag.start) // (5 * TICK))
            player.publish(message)

    numbers = [number_in(each.images["front"][0]) for each in seen]
    stamps = [ros2_types().deserialize_cdr(data, ACTION_CHUNK).source_stamps[0] for data in chunks]
    assert numbers == [round((nanoseconds(stamp) - START) * 30 / 1e9) for stamp in stamps]
    assert max(numbers) > 24 and not set(numbers) & set(range(14, 24))
    result = replay(with_chunks(bag, chunks, tmp_path / "run"), "--robot", robot, "--max-error", 1e-6)
    assert result["inferences"] == len(chunks)
