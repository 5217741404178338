"""The node beside a controller that publishes its state, beside other commanders, and with a dead-man switch."""

import sys

import numpy as np
import pytest

pytest.importorskip("rclpy")

from std_msgs.msg import Float64MultiArray, String
from support.dds_rig import SUCCESS
from support.invariant import monitored
from support.outputs import FORWARD
from support.policies import RelativePolicy, ScriptedPolicy
from support.rig import JOINTS, make_embodiment
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint


def moving(dds_rig, changes=None, **options):
    return monitored(dds_rig(changes, policy=RelativePolicy(make_embodiment(), [0.3] * 6), **options))


def test_the_node_waits_for_its_controller_and_follows_its_speed_scaling(control_msgs, dds_rig):
    rig = moving(dds_rig, publishes_state=True)
    controller = rig.controllers["arm"]
    controller.active = False
    assert rig.start().run(0.3).report["cause"] == "controller_inactive" and not rig.commands
    controller.activate(rig.position)
    travelled = []
    for factor in (1, 0.5, 0, 1):
        rig.run(0.01)  # So that the change falls between two ticks.
        controller.speed_scaling = factor
        before = rig.run(0.5).position[0]
        travelled.append(rig.run(0.4).position[0] - before)
    assert travelled == pytest.approx(np.array([1, 0.5, 0, 1]) * 0.3 * 0.4, abs=0.02)
    controller.active = False
    assert rig.run(0.4).report["cause"] == "controller_inactive"


def test_a_state_that_the_node_could_not_read_is_refused(control_msgs, dds_rig, monkeypatch):
    rig = dds_rig(publishes_state=True)
    monkeypatch.setitem(sys.modules, "control_msgs.msg", None)
    assert rig.node.trigger_configure() == SUCCESS and rig.node.trigger_activate() == SUCCESS
    assert rig.report["state"] == "fault" and "install ros-jazzy-control-msgs" in rig.report["message"]


def test_an_idle_commander_is_fine_and_a_busy_one_is_not(dds_rig):
    rig = dds_rig(FORWARD)
    rival = rig.peer.create_publisher(Float64MultiArray, "/arm_controller/commands", 1)
    assert rig.start().run(0.3).report["state"] == "running"
    rival.publish(Float64MultiArray(data=rig.position.tolist()))
    assert rig.run(0.05).report["cause"] == "controller_in_use"
    assert rig.reset().success
    rig.instruct("pick up the cube")
    assert rig.run(0.2).report["state"] == "waiting" and rig.run(0.4).report["state"] == "running"


def test_of_two_nodes_on_one_controller_only_one_runs_at_a_time(dds_rig):
    rig = moving(dds_rig).start().run(0.2)
    policy = ScriptedPolicy(make_embodiment(), lambda t: 0.0)
    second = rig.add_node(rig.robot.path, policy, namespace="second")
    instructions = rig.peer.create_publisher(String, "/second/groot_policy/instruction", 1)
    rig.wait(instructions.get_subscription_count)
    rig.run(0.2)
    instructions.publish(String(data="go home"))
    rig.run(0.6)
    first_loop = rig.node._session.loop
    second_loop = second._session.loop
    assert (first_loop.state, second_loop.problem.cause) == ("running", "controller_in_use") and not policy.calls
    rig.instruct("")
    rig.run_until(lambda: second_loop.chunks > 3)
    assert first_loop.state == "idle"


def test_a_node_that_only_watches_is_no_controller(dds_rig):
    rig = dds_rig()
    [controller] = [each for each in rig.peer.subscriptions if each.topic_name.endswith("joint_trajectory")]
    rig.peer.destroy_subscription(controller)
    assert "nobody listens on /arm_controller/joint_trajectory" in rig.start().run(0.2).report["message"]


def test_contradicting_publishers_are_named(dds_rig):
    rig = dds_rig().start().run(0.2)
    rig.report_joints = lambda position: [position, position + 0.5]
    assert "/joint_states is published by rig" in rig.run(0.1).report["message"]


def test_a_grip_stays_through_a_new_configure(dds_rig):
    rig = dds_rig(policy=ScriptedPolicy(make_embodiment(), lambda t: [0] * 5 + [0.6])).start()
    rig.run_until(lambda: rig.position[5] > 0.2)
    rig.blocked[5] = True
    rig.run(0.8).node.trigger_deactivate()
    gripping = len(rig.references)
    assert rig.run(0.3).node.trigger_cleanup() == SUCCESS
    assert rig.start().run(0.3).report["state"] == "running"
    assert np.array(rig.references[gripping:])[:, 5] == pytest.approx(0.6, abs=1e-3)


@pytest.mark.parametrize("changes", [{}, FORWARD])
def test_a_grip_that_someone_else_made_stays_when_the_policy_takes_over(dds_rig, changes):
    rig = dds_rig(changes, policy=ScriptedPolicy(make_embodiment(), lambda t: [0] * 5 + [0.6])).activate()
    message = Float64MultiArray(data=[0.0] * 5 + [0.6])
    if not changes:
        point = JointTrajectoryPoint(positions=message.data, velocities=[0.0] * 6)
        message = JointTrajectory(joint_names=JOINTS, points=[point])
    rig.place([0] * 5 + [0.2]).blocked[5] = True
    rig.run(0.4).peer.create_publisher(type(message), rig.robot.outputs["arm"].topic, 1).publish(message)
    gripping = len(rig.run(0.1).references)
    rig.instruct("put it down")
    assert rig.run(0.8).report["state"] == "running"
    assert np.array(rig.references[gripping:])[:, 5] == pytest.approx(0.6, abs=1e-3)


def test_the_robot_moves_only_while_the_heartbeat_says_so(dds_rig):
    rig = moving(dds_rig, {"enable": {"topic": "/deadman"}}).start().run(0.4)
    rig.heartbeat = None
    count = len(rig.run(0.6).commands)
    assert (rig.report["state"], rig.report["cause"]) == ("waiting", "not_enabled")
    assert len(rig.run(0.2).commands) == count
    rig.heartbeat = True
    assert rig.run(0.2).report["state"] == "running"
