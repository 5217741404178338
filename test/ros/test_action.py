"""The action ~/run and the service ~/finish, over DDS. The monitor holds every command to the limits."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

pytest.importorskip("rclpy")

from action_msgs.msg import GoalStatus
from rclpy.action import ActionClient
from support.dds_rig import SUCCESS, RunPolicy, needs_action
from support.domain import DOMAIN
from support.invariant import monitored
from support.policies import RelativePolicy, wave
from support.rig import make_embodiment

pytestmark = needs_action
SUCCEEDED = GoalStatus.STATUS_SUCCEEDED
CANCELED = GoalStatus.STATUS_CANCELED
ABORTED = GoalStatus.STATUS_ABORTED
# Once its goal is accepted it does not spin, and it exits when its input ends.
CLIENT = """
import sys, rclpy
from rclpy.action import ActionClient
from groot_thor_ros.action import RunPolicy
rclpy.init()
node = rclpy.create_node("tree")
clients = [ActionClient(node, RunPolicy, "/groot_policy/run") for _ in range(2)]
clients[0].wait_for_server()
rclpy.spin_until_future_complete(node, clients[0].send_goal_async(RunPolicy.Goal(instruction="from afar")))
sys.stdin.read()
node.destroy_node()
rclpy.shutdown()
"""


@pytest.fixture
def moving(dds_rig):
    def make(changes=None):
        return monitored(dds_rig(changes, policy=RelativePolicy(make_embodiment(), [0.3] * 6))).activate()

    return make


def test_a_goal_runs_to_its_time_limit_and_is_answered_once_the_arm_is_at_rest(moving):
    rig = moving()
    goal = rig.send_goal(timeout=0.6)
    rig.run(0.32)
    goal.feedback.clear()
    rig.wait(lambda: goal.feedback)
    assert goal.handle.status == GoalStatus.STATUS_EXECUTING
    assert (goal.feedback[-1].state, goal.feedback[-1].elapsed) == ("running", pytest.approx(0.3, abs=0.021))
    assert goal.feedback[-1].chunks == len(rig.chunks) > 5
    rig.run_until(goal.has_ended)
    assert (goal.status, goal.result.cause, goal.result.outcome) == (SUCCEEDED, "timeout", "unknown")
    assert goal.result.duration == pytest.approx(0.6) and not goal.result.recording
    count = len(rig.commands)
    assert not rig.controllers["arm"].velocity.any() and len(rig.run(0.2).commands) == count


def test_a_goal_goes_to_the_start_and_ends_when_the_policy_has_settled(dds_rig):
    rig = monitored(dds_rig({"start_pose": {"j1": 0.1}}, policy=RelativePolicy(make_embodiment(), [0] * 6))).activate()
    goal = rig.send_goal(go_to_start=True, settle_time=0.2)
    assert (rig.result_of(goal).cause, goal.status) == ("settled", SUCCEEDED)
    assert rig.position[0] == pytest.approx(0.1, abs=1e-3) and goal.result.duration < 0.5


@pytest.mark.parametrize("outcome", ["success", "failure"])
def test_finish_gives_the_outcome(moving, outcome):
    rig = moving()
    goal = rig.send_goal()
    assert rig.run(0.2).finish(outcome == "success").success
    assert (rig.result_of(goal).cause, goal.result.outcome, goal.status) == ("finished", outcome, SUCCEEDED)
    assert not rig.finish(True).success
    rig.instruct("pick up the cube")
    assert rig.run(0.1).finish(True).success and rig.report["state"] == "idle"


def test_a_cancelled_goal_is_answered_only_when_a_long_stop_is_over(dds_rig):
    rig = monitored(dds_rig({"limits.j1.acceleration": 4}, policy=RelativePolicy(make_embodiment(), [1.5] * 6)))
    goal = rig.activate().send_goal()
    rig.run(0.5).wait(goal.handle.cancel_goal_async().done)
    assert rig.run_until(goal.has_ended) > 0.2 and not rig.controllers["arm"].velocity.any()
    assert (goal.result.cause, goal.status, rig.report["state"]) == ("cancelled", CANCELED, "idle")


def test_a_goal_or_an_instruction_takes_over_without_a_stop(dds_rig):
    rig = monitored(dds_rig()).activate()
    first = rig.send_goal("one")
    second = rig.run(1).send_goal("two")
    rig.wait(first.has_ended)
    rig.run(0.2).instruct("three")
    rig.run(0.2).wait(second.has_ended)
    assert [(goal.status, goal.result.cause) for goal in (first, second)] == [(ABORTED, "preempted")] * 2
    assert np.array(rig.references[-45:]) == pytest.approx(wave(rig.seconds + np.arange(-44, 1) * 0.01), abs=0.003)
    assert list(dict.fromkeys(call.observation.instruction for call in rig.policy.calls)) == ["one", "two", "three"]


def test_a_fault_aborts_the_goal_and_neither_a_cancel_nor_a_goal_clears_it(moving):
    rig = moving()
    goal = rig.send_goal()
    rig.run(0.2).cameras_on = False
    rig.run_until(lambda: rig.report["state"] == "fault")
    rig.wait(goal.handle.cancel_goal_async().done)
    assert (rig.result_of(goal).cause, goal.status) == ("stale_camera", ABORTED)
    rig.cameras_on = True
    again = rig.run(0.1).send_goal()
    assert (rig.result_of(again).cause, again.status, rig.report["state"]) == ("stale_camera", ABORTED, "fault")
    assert again.result.message.endswith("until you call /groot_policy/reset")


def test_a_goal_that_cannot_run_says_why_and_leaves_the_present_one_alone(dds_rig):
    rig = dds_rig()
    early = rig.send_goal()
    good = rig.activate().send_goal()
    bad = rig.run(0.1).send_goal(timeout=float("nan"))
    rig.wait(lambda: early.has_ended() and bad.has_ended())
    assert [(goal.status, goal.result.cause) for goal in (early, bad)] == [
        (ABORTED, "not_active"),
        (ABORTED, "bad_goal"),
    ]
    assert rig.run(0.1).report["state"] == "running" and not good.has_ended()


def test_goals_that_came_while_the_policy_loaded_do_not_start_with_the_node(dds_rig):
    rig = dds_rig()
    client = ActionClient(rig.peer, RunPolicy, "/groot_policy/run")
    rig.action_clients["groot_policy"] = client
    rig.wait(client.server_is_ready)
    requests = [client.send_goal_async(RunPolicy.Goal(instruction="lift it")) for _ in range(10)]
    assert rig.node.bring_up(rig.executor)
    rig.wait(lambda: all(request.done() for request in requests))
    assert rig.report["state"] == "idle"
    answer = requests[-1].result().get_result_async()
    rig.wait(answer.done)
    assert answer.result().result.cause == "not_active"


def test_a_deactivation_aborts_the_goal_also_if_a_cleanup_follows_at_once(moving):
    rig = moving()
    goal = rig.send_goal()
    assert rig.run(0.2).node.trigger_deactivate() == SUCCESS and rig.node.trigger_cleanup() == SUCCESS
    rig.wait(goal.has_ended)
    assert (goal.status, goal.result.cause) == (ABORTED, "deactivated")


def test_a_goal_waits_through_a_hand_over(moving):
    rig = moving({"enable": {"topic": "/deadman"}})
    goal = rig.send_goal()
    rig.run(0.3).heartbeat = False
    rig.run(0.5).wait(lambda: goal.feedback[-1].state == "waiting")
    rig.place([-0.4] * 6).monitor.excuse()
    rig.run(0.3).heartbeat = True
    rig.run(0.3).wait(lambda: goal.feedback[-1].state == "running")
    assert -0.4 < rig.position[0] < -0.3 and not goal.has_ended()


@pytest.fixture
def client_process():
    environment = os.environ | {"ROS_DOMAIN_ID": str(DOMAIN)}
    with subprocess.Popen([sys.executable, "-c", CLIENT], stdin=subprocess.PIPE, env=environment) as process:
        yield process
        process.kill()


def keep_running(rig, seconds):
    """For that long on the wall clock, which is the one that clients are watched by."""
    deadline = time.monotonic() + seconds
    rig.wait(lambda: time.monotonic() > deadline)
    return rig.run(0.1).report


def test_a_goal_stops_when_its_client_exits_although_a_recorder_listens(moving, client_process):
    rig = moving()
    rig.peer.create_subscription(RunPolicy.Impl.FeedbackMessage, "/groot_policy/run/_action/feedback", id, 10)
    rig.wait(lambda: rig.report["instruction"] == "from afar")
    assert rig.run(0.3).report["state"] == "running"
    client_process.stdin.close()
    rig.wait(lambda: rig.report["cause"] == "client_lost")
    assert not rig.run(0.4).controllers["arm"].velocity.any()


def test_a_goal_stops_when_its_client_is_killed_but_never_while_its_client_lives(dds_rig, client_process):
    rig = monitored(dds_rig()).activate()
    rig.wait(lambda: rig.report["instruction"] == "from afar")
    assert keep_running(rig, 4.6)["state"] == "running"
    client_process.kill()
    rig.wait(lambda: rig.report["cause"] == "client_lost")
    assert "has not acknowledged" in rig.report["message"]

    goal = rig.run(0.3).send_goal()
    assert rig.peer.count_clients("/groot_policy/run/_action/get_result") == 3, "the dead are still in the graph"
    assert keep_running(rig, 4.6)["state"] == "running" and not goal.has_ended()
