"""The node's lifecycle, parameters and topics, over DDS."""

import gc
import logging
import math
import sys
import threading
import weakref

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import Float64MultiArray, String
from support.controller import SECOND
from support.dds_rig import SUCCESS, RunPolicy, nanoseconds
from support.outputs import FORWARD, GRIPPER, POSE, SPLIT, TOOL_KEYS, TWIST, VELOCITY
from support.policies import ScriptedPolicy, wave
from support.rig import ARM_KEYS, JOINTS, make_embodiment, write_arm_checkpoint

from groot_thor_ros import Observation, Prefix, load_policy
from groot_thor_ros.control.parameters import RULES, read_parameter_values
from groot_thor_ros.ros import policy_host, reports, subscriptions

needs_messages = pytest.mark.skipif(not reports.ActionChunk, reason="needs the built messages")
LIMIT = '<joint name="{}" type="revolute"><limit lower="-0.4" upper="0.4" velocity="2"/></joint>'
URDF = f"<robot>{''.join(map(LIMIT.format, JOINTS))}</robot>"


def set_parameter(rig, name, value):
    client = rig.peer.create_client(SetParameters, "/groot_policy/set_parameters")
    return rig.call(
        client, SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
    ).results[0]


@pytest.mark.parametrize("reliable", [True, False])
@pytest.mark.parametrize("stamped", [True, False])
def test_the_arm_follows_at_25_hz(dds_rig, reliable, stamped):
    rig = dds_rig(reliable=reliable, stamped=stamped, latency=0.038).activate().run(0.3)
    assert not rig.commands and rig.report["state"] == "idle"
    rig.instruct("pick up the cube")
    rig.run(1.5)
    assert set(np.diff([command.at for command in rig.commands])) == {SECOND // 25}
    assert rig.position == pytest.approx(wave([rig.seconds])[0], abs=0.003)
    [camera] = rig.peer.get_subscriptions_info_by_topic("/front/image_raw")
    assert (camera.qos_profile.reliability == ReliabilityPolicy.RELIABLE) == reliable
    report = rig.next_report()
    assert (report["rate_hz"], report["skipped_ticks"], report["chunking"]) == ("25.00", "0", "rtc")


def test_a_busy_tick_is_counted_and_the_controller_still_hears_from_us(dds_rig):
    rig = dds_rig(latency=0.11).start().run(1.2)
    report = rig.next_report()
    assert (
        int(report["skipped_ticks"]) == pytest.approx(2 * int(report["chunks"]), abs=2) and int(report["chunks"]) >= 9
    )
    assert len(rig.commands) == pytest.approx(25 * 1.1, abs=2)


@pytest.mark.parametrize(("wait", "state"), [(0.3, "running"), (5.1, "idle")])
def test_an_instruction_moves_nothing_while_inactive_and_expires(dds_rig, wait, state):
    rig = dds_rig()
    assert rig.node.trigger_configure() == SUCCESS
    rig.wait(rig._instructions.get_subscription_count)
    rig.instruct("pick up the cube")
    assert not rig.stall(wait).run(0.1).commands and not rig.policy.calls
    assert rig.node.trigger_activate() == SUCCESS and rig.run(0.3).report["state"] == state


@pytest.mark.parametrize(
    ("changes", "parameters", "message"),
    [
        ({"cameras.wrist": {"topic": "/w", "size": [4, 3]}}, {}, "expected ['front'], given ['front', 'wrist']"),
        ({"limits": None}, {}, "only dry_run starts"),
        ({"outputs.arm.scale": 0.01}, {}, "far exceeds the limits"),
        ({"limits": "urdf"}, {}, "nothing came on /robot_description"),
        (GRIPPER, {}, "install ros-jazzy-control-msgs"),
        ({}, {"robot": ""}, "the parameter robot is not set"),
        ({}, {"robot": "absent.yaml"}, "cannot read"),
        ({}, {"rate_hs": 30}, "did you mean 'rate_hz'"),
        ({}, {"rate_hz": 0}, "rate_hz must be from 5 to 200"),
        ({}, {"execution_horizon": 17}, "only 16 steps"),
    ],
)
def test_a_failed_configure_says_why_and_leaves_nothing_behind(
    dds_rig, capfd, monkeypatch, changes, parameters, message
):
    monkeypatch.setattr(subscriptions, "DESCRIPTION_WAIT", 0.05)
    monkeypatch.setitem(sys.modules, "control_msgs.action", None)
    rig = dds_rig(changes, **parameters)
    before = len(list(rig.node.subscriptions)), len(list(rig.node.publishers)), threading.active_count()
    assert rig.node.trigger_configure() != SUCCESS
    assert rig.report["cause"] == "configure_failed" and message in rig.report["message"]
    assert capfd.readouterr().err.count(message) == 1
    assert (len(list(rig.node.subscriptions)), len(list(rig.node.publishers)), threading.active_count()) == before


def test_the_policy_is_warmed_up_at_configure_on_the_thread_that_will_run_it(dds_rig):
    rig = dds_rig()
    threads = []
    rig.policy.warm_up = lambda sizes: threads.append((threading.get_ident(), sizes)) or 0.0
    assert rig.node.trigger_configure() == SUCCESS
    warmed, sizes = threads[0]
    rig.policy.script = lambda t: threads.append(threading.get_ident()) or 0.0
    rig.node.trigger_activate()
    rig.instruct("pick up the cube")
    rig.run(0.2)
    assert sizes == {"front": (32, 24)} and threads[-1] == warmed != threading.get_ident()


def test_the_latency_that_configure_reports_is_that_of_a_warm_call(dds_rig, capfd):
    rig = dds_rig()
    seconds = iter([90.0, 0.008, 0.011])
    rig.policy.warm_up = lambda sizes: next(seconds)
    assert rig.node.trigger_configure() == SUCCESS
    assert "about 8 ms a chunk" in capfd.readouterr().err


def test_what_the_policy_logs_while_it_loads_reaches_the_nodes_log(dds_rig, capfd):
    rig = dds_rig()
    log = logging.getLogger("groot_thor_ros.backends.triton")
    levels = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    def warm_up(sizes):
        for level in levels:
            log.log(level, "tuning %d", level)
        return 0.0

    rig.policy.warm_up = warm_up
    assert rig.node.trigger_configure() == SUCCESS and rig.node.trigger_cleanup() == SUCCESS
    log.info("tuning after cleanup")
    lines = {
        (line.split()[0], line.split("]: ")[-1]) for line in capfd.readouterr().err.splitlines() if "tuning" in line
    }
    assert lines == {("[INFO]", "tuning 20"), ("[WARN]", "tuning 30"), ("[ERROR]", "tuning 40")}


def test_a_wrong_value_can_be_put_right_without_a_restart(dds_rig):
    rig = dds_rig(speed=-1)
    assert rig.node.trigger_configure() != SUCCESS
    assert set_parameter(rig, "speed", 1).successful and rig.start().run(0.2).commands


def test_a_back_end_that_is_too_slow_is_refused_at_activation(dds_rig):
    rig = dds_rig()
    rig.policy.warm_up = lambda sizes: 0.3
    assert rig.node.trigger_configure() == SUCCESS and rig.node.trigger_activate() != SUCCESS
    assert rig.report["cause"] == "activate_failed" and "lower `speed`" in rig.report["message"]
    assert set_parameter(rig, "speed", 0.5).successful and rig.node.trigger_activate() == SUCCESS
    assert "has to last" in set_parameter(rig, "speed", 1).reason


def test_tuning_changes_while_the_arm_moves(dds_rig):
    rig = dds_rig(rate_hz=20, latency=0.01).start().run(0.5)
    assert rig.commands[-1].at - rig.commands[-2].at == SECOND // 20
    for name, value in {"rate_hz": 50, "chunking": "blend", "speed": 0.5, "camera_timeout": 2}.items():
        assert set_parameter(rig, name, value).successful
    rig.run(0.3).cameras_on = False
    assert rig.run(1).report["state"] == "running" and rig.commands[-1].at - rig.commands[-2].at == SECOND // 50
    assert rig.policy.calls[-1].prefix is None and rig.policy.step == 1 / 15
    for name, value, reason in [
        ("rate_hz", -1, "5 to 200"),
        ("speed", 9.0, "out of range"),
        ("chunking", "x", "Choices"),
        ("dry_run", True, "clean up"),
    ]:
        assert reason in set_parameter(rig, name, value).reason
    assert rig.node.get_parameter("rate_hz").value == 50


def test_a_missing_clock_is_named(dds_rig):
    rig = dds_rig()
    rig.now = -rig.STEP
    rig.step()
    assert rig.node.trigger_configure() == SUCCESS and rig.node.trigger_activate() == SUCCESS
    assert "nothing has come on /clock" in rig.report["warnings"]


@pytest.mark.parametrize("namespace", ["", "left", "/cell/left"])
def test_a_parameter_file_reads_as_ros_reads_it(context, tmp_path, namespace):
    names = ["/**", "/*", "/*/groot_policy", "/**/left/*", "/left/groot_policy", "/groot_policy", "/right/groot_policy"]
    own = "speed", "blend_time", "camera_timeout", "state_timeout", "frozen_timeout", "tracking_error", "state_margin"
    lines = [f"{name}: {{ros__parameters: {{{key}: 0.7}}}}" for name, key in zip(names, own, strict=True)]
    lines.append("cell: {left: {groot_policy: {ros__parameters: {speed: 0.1, use_sim_time: true}}}}")
    (path := tmp_path / "params.yaml").write_text("\n".join(lines))
    arguments = ["--ros-args", "--params-file", str(path)]
    node = rclpy.create_node("groot_policy", context=context, namespace=namespace, cli_args=arguments)
    expected = {name: parameter.value for name, parameter in node._parameter_overrides.items()}
    node.destroy_node()
    assert read_parameter_values(path, namespace) == expected and len(expected) > 2


def test_every_parameter_is_described(dds_rig):
    node = dds_rig().node
    for name, rule in RULES.items():
        descriptor = node.describe_parameter(name)
        assert descriptor.description == rule.meaning
        assert bool(descriptor.floating_point_range or descriptor.integer_range) == bool(rule.bounds)


@pytest.mark.parametrize("source", ["topic", "parameter"])
def test_limits_come_from_the_robot_description(dds_rig, source):
    rig = dds_rig({"limits": "urdf"}, robot_description=URDF * (source == "parameter"))
    if source == "topic":
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        rig.peer.create_publisher(String, "/robot_description", latched).publish(String(data=URDF))
    rig.start().run(1)
    assert max(command.values.max() for command in rig.commands) == pytest.approx(0.4, abs=1e-12)
    report = rig.next_report()
    assert "j1 position" in report["limited"] and int(report["limited_commands"]) and rig.diagnostics[-1].level == b"\1"


@needs_messages
def test_a_dry_run_publishes_only_chunks(dds_rig):
    rig = dds_rig({"limits": None}, dry_run=True).start().run(0.3)
    assert rig.chunks and not rig.peer.count_publishers("/arm_controller/joint_trajectory")
    rig.node.trigger_deactivate()
    assert not rig.run(0.1).commands


@needs_messages
def test_a_chunk_carries_all_that_it_takes_to_compute_it_again(dds_rig, tmp_path):
    policy = load_policy(write_arm_checkpoint(tmp_path / "checkpoint", reach=0.3), backend="torch")
    rig = dds_rig(policy=policy, seed=5)
    frames = {}
    deliver = rig.deliver

    def record(topic, message):
        if hasattr(message, "data"):
            frames[nanoseconds(message.header.stamp)] = np.frombuffer(message.data, np.uint8).reshape(24, 32, 3)
        deliver(topic, message)

    rig.deliver = record
    rig.activate().node._session.loop.expect_latency(0.03)  # Warm-up was timed on a machine that may be loaded.
    rig.instruct("pick up the cube")
    assert len(rig.run(0.4).chunks) >= 8 and rig.chunks[-1].prefix_frozen

    for chunk in rig.chunks:

        def by_key(values, chunk=chunk):
            return dict(zip(chunk.keys, np.split(np.reshape(values, (-1, 6)), [chunk.widths[0]], axis=1), strict=True))

        stamps = dict(zip(chunk.sources, map(nanoseconds, chunk.source_stamps), strict=True))
        observation = Observation({"front": frames[stamps["front"]]}, by_key(chunk.state), chunk.instruction)
        prefix = Prefix(by_key(chunk.prefix), chunk.prefix_frozen, chunk.prefix_ramp_rate) if chunk.prefix else None
        again = policy.act(observation, seed=chunk.seed, prefix=prefix)
        assert all((again[key] == values).all() for key, values in by_key(chunk.values).items())
        assert (chunk.seed, chunk.steps, chunk.step_seconds) == (5 + chunk.sequence, 16, 1 / 30)
        assert nanoseconds(chunk.header.stamp) == stamps["single_arm"]


@pytest.mark.parametrize("changes", [SPLIT, FORWARD])
def test_other_joint_controllers(dds_rig, changes):
    rig = dds_rig(changes).start().run(1.2)
    assert rig.position == pytest.approx(wave([rig.seconds])[0], abs=0.015)
    rig.node.trigger_deactivate()
    stopped = rig.run(0.3).position
    count = len(rig.commands)
    assert rig.run(0.3).position == pytest.approx(stopped) and len(rig.commands) == count


def test_poses_in_and_out(dds_rig):
    target = [0.35, 0.05, 0.3, 0, 0, 0.2]
    policy = ScriptedPolicy(make_embodiment(state=TOOL_KEYS, actions=TOOL_KEYS), lambda t: target)
    rig = dds_rig(POSE, policy=policy).start().run(0.6)
    assert rig.tool == pytest.approx([0.35, 0.05, 0.3, 0, 0, math.sin(0.1), math.cos(0.1)])
    assert policy.calls[-1].observation.state["eef"][0] == pytest.approx(target)


@pytest.mark.parametrize(("changes", "keys"), [(VELOCITY, ARM_KEYS), (TWIST, TOOL_KEYS)])
def test_velocities_end_in_zero(dds_rig, changes, keys):
    speeds = [0.1, 0.05, -0.05, 0.2, 0.3, 0.4]
    rig = dds_rig(changes, policy=ScriptedPolicy(make_embodiment(state=keys, actions=keys), lambda t: speeds))
    assert rig.start().run(0.3).commands[-1].values == pytest.approx(speeds)
    rig.gate.release.release(1000)
    rig.node.trigger_shutdown()
    assert rig.run(0.1).commands[-1].values.tolist() == [0] * 6 and rig.policy.closed


def test_compressed_images_and_arrays_in(dds_rig):
    import cv2

    array = {"type": "float64_multi_array", "topic": "/jaw", "joints": ["jaw"], "indices": [1], "scale": 2}
    rig = dds_rig({"cameras.front.topic": "/front/compressed", "state.gripper": array}).start()
    blue = cv2.imencode(".png", np.full((24, 32, 3), (255, 0, 0), np.uint8))[1].tobytes()
    rig.wait(lambda: rig.publishers["/front/compressed"].get_subscription_count())
    rig.publishers["/front/compressed"].publish(CompressedImage(format="png", data=blue))
    rig.publishers["/jaw"].publish(Float64MultiArray(data=[9.0, 0.25]))
    observation = rig.run(0.1).policy.calls[0].observation
    assert observation.images["front"][0][0, 0].tolist() == [0, 0, 255] and observation.state["gripper"] == 0.5
    assert rig.commands[0].values[0, 5] == 0.25


def test_cleanup_lets_go_of_the_policy_and_configure_works_again(dds_rig):
    rig = dds_rig()
    threads = threading.active_count()
    for _ in range(3):
        count = len(rig.commands)
        rig.start().run(0.2)
        loop = weakref.ref(rig.node._session.loop)
        assert len(rig.commands) > count and rig.node.trigger_deactivate() == SUCCESS
        rig.run(0.3)
        assert rig.node.trigger_cleanup() == SUCCESS
        rig.run(0.1)
        gc.collect()
        assert rig.policy.closed and loop() is None and threading.active_count() == threads


def test_a_policy_that_fails_to_close_is_logged(dds_rig, capfd):
    rig = dds_rig()
    rig.policy.close = lambda: 1 / 0
    assert rig.node.trigger_configure() == SUCCESS and rig.node.trigger_cleanup() == SUCCESS
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_cleanup_does_not_wait_for_ever_on_a_hung_back_end(dds_rig, capfd, monkeypatch):
    monkeypatch.setattr(policy_host, "CLOSE_WAIT", 0.05)
    rig = dds_rig(latency=math.inf).start().run(0.1)
    assert rig.node.trigger_deactivate() == SUCCESS and rig.node.trigger_cleanup() == SUCCESS
    assert "has not returned" in capfd.readouterr().err and not rig.policy.closed
    rig.gate.release.release()
    rig.wait(lambda: rig.policy.closed)
    assert not rig.commands


def test_a_destroyed_node_leaves_the_graph_without_a_garbage_collection(dds_rig):
    rig = dds_rig().activate()
    second = rig.add_node(rig.robot.path, ScriptedPolicy(make_embodiment()), namespace="second")
    services = ["change_state", "reset"] + (["run/_action/send_goal"] if RunPolicy else [])

    def traces():
        nodes = rig.peer.get_node_names_and_namespaces().count(("groot_policy", "/second"))
        return [nodes, *(rig.peer.count_services(f"/second/groot_policy/{name}") for name in services)]

    rig.wait(lambda: all(traces()))
    rig.remove_node(second)
    assert not any(traces())
