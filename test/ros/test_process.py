"""The node as its own process, with a real checkpoint, on the wall clock."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy
from action_msgs.msg import GoalStatus
from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.srv import SetParameters
from rclpy.action import ActionClient
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import String
from support.commands import run_json
from support.controller import SECOND, TrajectoryController
from support.dds_rig import PATIENCE, RigGoal, RunPolicy, from_ros, needs_action, to_ros
from support.domain import DOMAIN
from support.recordings import read_bag
from support.rig import JOINTS, MS, image, joint_state, make_robot, write_arm_checkpoint, write_robot
from trajectory_msgs.msg import JointTrajectory

NODE = ["-m", "groot_thor_ros.ros.node"]
WITHOUT_MESSAGES = "import sys; sys.modules['groot_thor_ros.msg'] = sys.modules['groot_thor_ros.action'] = None"
# A policy that takes this many seconds, once it has got the arm moving.
SCRIPTED = """
import itertools, sys, time
from groot_thor_ros.checkpoint.metadata import open_checkpoint
from groot_thor_ros.ros.node import main
from support.policies import ScriptedPolicy
count = itertools.count()
class Slow(ScriptedPolicy):
    def act(self, *arguments, **options):
        time.sleep({latency} if len(self.calls) > 2 else 0)
        return super().act(*arguments, **options)
def ramp(seconds):
    return min(0.02 * next(count), 1.4)
sys.exit(main(load=lambda source, **_: Slow(open_checkpoint(source).embodiment(), ramp)))
"""
INTERRUPTED = """
import os, signal, sys, time
from groot_thor_ros.ros.node import main
def load(source, **_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.3)
sys.exit(main(load=load))
"""
PATIENT = dict.fromkeys(("camera_timeout", "state_timeout", "inference_timeout"), 10) | {"speed": 0.05}


class Session:
    """A node process, and an arm that follows it."""

    def __init__(self, context, path, command, settings):
        self.peer = peer = rclpy.create_node("arm", context=context, enable_rosout=False)
        self.executor = SingleThreadedExecutor(context=context)
        self.executor.add_node(peer)
        self.controller = TrajectoryController(JOINTS, np.zeros(6))
        self.output = make_robot().outputs["arm"]
        self.trajectories = []
        self.reports = []
        peer.create_subscription(JointTrajectory, self.output.topic, self._obey, 10)
        peer.create_subscription(
            DiagnosticArray, "/diagnostics", lambda m: self.reports.append(m.status[0].message), 10
        )
        self._joints = peer.create_publisher(JointState, "/joint_states", 10)
        self._camera = peer.create_publisher(Image, "/front/image_raw", 1)
        self._instruction = peer.create_publisher(String, "/groot_policy/instruction", 1)
        self._transitions = peer.create_client(ChangeState, "/groot_policy/change_state")
        self._random = np.random.default_rng(0)
        peer.create_timer(0.02, self._sense)

        settings = {"robot": path, "tracking_timeout": 0, **PATIENT, **settings}
        arguments = [word for name, value in settings.items() for word in ("-p", f"{name}:={value}")]
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, *command, "--ros-args", *arguments],
            env={**os.environ, "ROS_DOMAIN_ID": str(DOMAIN), "PYTHONPATH": os.pathsep.join(paths)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def change(self, transition):
        self.wait(self._transitions.service_is_ready)
        future = self._transitions.call_async(ChangeState.Request(transition=Transition(id=transition)))
        self.wait(future.done)
        return future.result().success

    def set(self, name, value):
        client = self.peer.create_client(SetParameters, "/groot_policy/set_parameters")
        self.wait(client.service_is_ready)
        future = client.call_async(SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()]))
        self.wait(future.done)
        return future.result().results[0].successful

    def start(self):
        self.wait(lambda: self.reports)  # By now each side has found the other.
        assert self.change(Transition.TRANSITION_CONFIGURE) and self.change(Transition.TRANSITION_ACTIVATE)
        self.wait(lambda: self.controller.accepted >= 8)

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.reports[-1:]
            self.executor.spin_once(timeout_sec=0.02)

    def end(self, number):
        self.process.send_signal(number)
        self.signalled = time.time_ns()
        self.wait(lambda: self.process.poll() is not None)
        return self.process.stderr.read()

    def close(self):
        self.process.kill()
        self.process.communicate()
        self.executor.shutdown()
        self.peer.destroy_node()

    def _obey(self, message):
        positions, stamp, times, velocities, names = from_ros(self.output, message)
        self.trajectories.append((stamp, times, positions, velocities))
        # Judged as of its stamp: how late a loaded machine delivers it is not the node's doing.
        self.controller.receive(stamp + 130 * MS, self.controller.reference, stamp, names, times, positions, velocities)

    def _sense(self):
        now = time.time_ns()
        self._joints.publish(to_ros(joint_state(now, JOINTS, self.controller.update(now))))
        self._camera.publish(to_ros(image(now, self._random.integers(0, 256, (24, 32, 3), np.uint8))))
        # Once it runs, the node is left alone: every instruction would wake its executor.
        if self.reports and self.reports[-1].startswith("idle"):
            self._instruction.publish(String(data="pick up the cube"))
        elif self.reports and self.reports[-1].startswith("fault: clock_jump"):  # The machine stalled the node.
            self._instruction.publish(String())


@pytest.fixture(scope="module")
def robot_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("process")
    write_arm_checkpoint(folder / "checkpoint")
    return write_robot(folder)


@pytest.fixture
def launch(context, robot_file):
    sessions = []

    def start(*command, **settings):
        sessions.append(Session(context, robot_file, command, settings))
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()
        assert not session.controller.rejected


def is_a_stop(trajectory):
    """One that follows the policy keeps moving for longer than a stop takes to come to rest."""
    _, _, _, velocities = trajectory
    return not velocities[-9:].any()


def expect_stop(session, number):
    log = session.end(number)
    session.wait(
        lambda: is_a_stop(session.trajectories[-1]) and any("shutdown" in report for report in session.reports)
    )
    # Each tick gives a trajectory, whose stamp lies 0.12 s or more before it. A stop is sent four times.
    after = [each for each in session.trajectories if each[0] + 0.12 * SECOND > session.signalled]
    assert len(after) <= 2 + 4 and all(is_a_stop(each) for each in after[2:])
    assert log.count(f"the node got {number.name}") == 1 and "Traceback" not in log
    return log


def test_a_checkpoint_drives_the_arm_until_sigint(launch):
    session = launch(*NODE)
    session.start()
    assert not session.change(Transition.TRANSITION_ACTIVATE)
    assert session.set("rate_hz", 20.0)
    count = session.controller.accepted
    session.wait(lambda: session.controller.accepted > count + 8)
    session.wait(lambda: np.abs(session.controller.reference).max() > 0.01)
    log = expect_stop(session, signal.SIGINT)
    assert session.process.returncode == 0
    assert "denoising steps" in log and "torch back end" in log and "chunking rtc" in log


@pytest.mark.parametrize(("number", "latency"), [(signal.SIGHUP, 0.038), (signal.SIGTERM, 0.12), (signal.SIGINT, 1e6)])
def test_a_signal_stops_the_arm_within_two_ticks_whatever_the_back_end_is_doing(launch, number, latency):
    session = launch("-c", SCRIPTED.format(latency=latency))
    session.start()
    log = expect_stop(session, number)
    assert ("has not returned" in log) == (session.process.returncode == 1)
    assert latency < 1 or "has not returned" in log


@needs_action
def test_a_signal_aborts_the_goal_before_the_process_ends(launch):
    session = launch("-c", SCRIPTED.format(latency=0.01), "--autostart")
    client = ActionClient(session.peer, RunPolicy, "/groot_policy/run")
    session.wait(lambda: session.controller.accepted)
    goal = RigGoal(client, session.wait, "lift it")
    session.wait(lambda: goal.feedback and goal.feedback[-1].chunks)
    expect_stop(session, signal.SIGTERM)
    session.wait(goal.has_ended)
    client.destroy()
    assert (goal.status, goal.result.cause, session.process.returncode) == (GoalStatus.STATUS_ABORTED, "shutdown", 0)


def test_the_ticks_stop_the_arm_while_the_back_end_hangs(launch):
    session = launch("-c", SCRIPTED.format(latency=1e6), inference_timeout=2)
    session.start()
    session.wait(lambda: session.reports[-1].startswith("fault: backend_hung") and is_a_stop(session.trajectories[-1]))


def test_autostart_needs_no_request_and_happens_once(launch):
    session = launch("-c", SCRIPTED.format(latency=0.01), "--autostart")
    session.wait(lambda: session.controller.accepted >= 8)
    assert session.change(Transition.TRANSITION_DEACTIVATE)
    session.wait(lambda: sum(report.startswith("inactive: deactivated") for report in session.reports) > 1)
    session.end(signal.SIGTERM)
    assert (session.process.returncode, session.process.stdout.read()) == (0, "The node is active.\n")


def test_a_failed_autostart_ends_the_process(launch):
    process = launch(*NODE, "--autostart", robot="absent.yaml").process
    assert process.wait(PATIENCE) == 1
    assert "absent.yaml: No such file" in process.stderr.read() and not process.stdout.read()


def test_a_signal_during_autostart_is_no_failure(launch):
    process = launch("-c", INTERRUPTED, "--autostart").process
    assert process.wait(PATIENCE) == 0
    assert "interrupted" in process.stderr.read() and not process.stdout.read()


def test_a_parameter_file_that_ros_cannot_read_is_named(tmp_path):
    (path := tmp_path / "params.yaml").write_text("groot_policy: {dry_run: true}")
    command = [sys.executable, *NODE, "--ros-args", "--params-file", path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 2 and "params.yaml" in ended.stderr and "Traceback" not in ended.stderr


def test_a_killed_node_without_generated_messages_leaves_the_arm_at_rest(launch):
    session = launch("-c", WITHOUT_MESSAGES + SCRIPTED.format(latency=0.01))
    session.start()
    assert "~/status and ~/action_chunk are absent" in session.end(signal.SIGKILL)
    for _, times, _, velocities in session.trajectories:
        assert times[-1] <= (0.12 + 0.4) * SECOND and not velocities[-1].any()


def test_a_killed_node_leaves_a_whole_bag_that_replay_repeats_exactly(launch, robot_file, tmp_path, capsys):
    """Its frames are timed by arrival, and race with the ticks. It needs no generated message."""
    path = write_robot(tmp_path, {"policy": str(robot_file.with_name("checkpoint")), "cameras.front.stamp": "arrival"})
    program = WITHOUT_MESSAGES + "\nfrom groot_thor_ros.ros.node import main; main()"
    session = launch("-c", program, robot=path, record_dir=tmp_path / "bags")
    session.start()
    session.wait(lambda: session.controller.accepted > 30)
    session.end(signal.SIGKILL)
    bag = read_bag(max(tmp_path.glob("bags/*")))
    assert [outcome.data for outcome in bag["/groot_policy/outcome"]] == ["unknown"]
    status, result = run_json(capsys, "replay", tmp_path / "bags", "--robot", path)
    assert (status, result["live_run"]["worst"]) == (0, 0)
    assert result["inferences"] >= len(bag["/groot_policy/action_chunk"]) > 3
