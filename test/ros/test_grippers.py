import ctypes
import hashlib
import os
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.outputs import GRIPPER
from support.policies import ScriptedPolicy
from support.rig import make_embodiment

SOURCE = Path(__file__).parent / "control_msgs"
LIBRARIES = ("generator_c", "typesupport_c", "typesupport_fastrtps_c", "typesupport_introspection_c", "generator_py")


@pytest.fixture(scope="module")
def control_msgs(request, context, tmp_path_factory):
    """The installed package, or else our copy of its two actions, built once into pytest's cache."""
    if find_spec("control_msgs"):
        return
    inputs = b"".join(path.read_bytes() for path in sorted(SOURCE.rglob("*.*"))) + (sys.prefix + sys.version).encode()
    name, cache = f"control_msgs_{hashlib.sha256(inputs).hexdigest()[:12]}", getattr(request.config, "cache", None)
    prefix = cache.mkdir(name) if cache else tmp_path_factory.mktemp(name)
    if not (prefix / "share/control_msgs/package.xml").exists():
        build = tmp_path_factory.mktemp("build")
        environment = dict.fromkeys(("AMENT_PREFIX_PATH", "CMAKE_PREFIX_PATH"), sys.prefix) | dict(os.environ)
        environment["PATH"] = f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}"
        options = [f"-DCMAKE_INSTALL_PREFIX={prefix}", f"-DPython3_EXECUTABLE={sys.executable}", "-DBUILD_TESTING=OFF"]
        for arguments in (["-S", SOURCE, "-B", build, *options], ["--build", build, "-j2", "--target", "install"]):
            subprocess.run(["cmake", *arguments], env=environment, check=True)
    # It is too late to set LD_LIBRARY_PATH, but a library that is loaded is found by its name.
    for library in LIBRARIES:
        ctypes.CDLL(str(prefix / f"lib/libcontrol_msgs__rosidl_{library}.so"))
    sys.path.append(str(next(prefix.glob("lib/python*/site-packages"))))


@pytest.fixture
def serve(control_msgs, dds_rig):
    """Starts a gripper controller beside a rig, and gives the list of the goals that it gets."""
    from rclpy.action import ActionServer, GoalResponse

    from groot_thor_ros.ros.inputs import interface

    servers = []

    def start(rig, accept=True):
        output, goals = rig.robot.outputs["gripper"], []
        action = interface(output.type)

        def judge(goal):
            goals.append(goal.command)
            return GoalResponse.ACCEPT if accept else GoalResponse.REJECT

        def execute(handle):
            handle.succeed()
            return action.Result()

        servers.append(ActionServer(rig.peer, action, output.topic, execute, goal_callback=judge))
        return goals

    yield start
    for server in servers:
        server.destroy()


def closing(dds_rig, changes=None):
    policy = ScriptedPolicy(make_embodiment(), lambda t: [0] * 5 + [0.5])
    return dds_rig(GRIPPER | (changes or {}), policy=policy, chunking="replace")


def test_a_parallel_gripper_gets_one_position_for_each_change(dds_rig, serve):
    rig = closing(dds_rig, {"outputs.gripper.max_effort": 20})
    goals = serve(rig)
    rig.start().run(0.3).policy.script = lambda t: [0] * 5 + [-0.25]
    rig.run(0.3).instruct("")
    rig.run(0.1).wait(lambda: len(goals) >= 2)
    assert [(goal.name, list(goal.position), list(goal.effort)) for goal in goals] == [
        (["jaw"], [0.5], [20]),
        (["jaw"], [-0.25], [20]),
    ]


def test_a_goal_waits_for_a_controller_that_is_late(dds_rig, serve):
    rig = closing(dds_rig, {"outputs.gripper.type": "gripper_command", "outputs.gripper.max_effort": 5})
    rig.start().run(0.2).wait(lambda: "nobody listens on /gripper/gripper_cmd" in rig.report["warnings"])
    goals = serve(rig)
    rig.run_until(lambda: goals)
    assert [(goal.position, goal.max_effort) for goal in goals] == [(0.5, 5)]


def test_a_goal_does_not_outlive_a_stop(dds_rig, serve):
    rig = closing(dds_rig).start().run(0.2)
    rig.instruct("")
    goals = serve(rig)
    rig.policy.script = lambda t: [0] * 5 + [-0.25]
    rig.run(0.2).instruct("let go")
    rig.run_until(lambda: goals)
    assert list(goals[0].position) == [-0.25]


def test_a_rejection_counts_that_comes_before_rclpy_has_noted_the_goal(dds_rig, serve, monkeypatch):
    from rclpy.action import client

    rig = closing(dds_rig)
    goals, future = serve(rig, accept=False), client.Future
    rig.activate().wait(rig.node._session._grippers[0].is_heard)

    def late_future():
        time.sleep(0.3)  # The executor has the answer by then.
        return future()

    monkeypatch.setattr(client, "Future", late_future)
    sender = threading.Thread(target=rig.node._session._grippers[0].send, args=[SimpleNamespace(values=[0.5])])
    problems = []
    rig.node._session._grippers[0]._report = problems.append
    sender.start()
    rig.wait(lambda: problems)
    sender.join()
    assert len(goals) == 1 and problems[0].cause == "goal_rejected"


def test_a_rejected_goal_stops_the_arm(dds_rig, serve):
    rig = closing(dds_rig)
    serve(rig, accept=False)
    rig.start().run_until(lambda: rig.report["cause"] == "goal_rejected")
    assert rig.sent("arm")[-1].stamp == 0
