"""`groot_thor run` and the example of two skills, each in a process of its own, against the node and the rig."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

from support.commands import ROOT, run
from support.dds_rig import needs_action
from support.domain import DOMAIN
from support.invariant import monitored
from support.policies import RelativePolicy, ScriptedPolicy
from support.recordings import read_bag
from support.rig import make_embodiment, write_robot

pytestmark = needs_action


@pytest.fixture
def start(tmp_path):
    """Starts `python WORDS`. Its two streams go to the files `out` and `err`."""
    processes = []

    def start(*words, stdin=subprocess.DEVNULL):
        environment = os.environ | {"ROS_DOMAIN_ID": str(DOMAIN)}
        with (tmp_path / "out").open("w") as out, (tmp_path / "err").open("w") as err:
            command = [sys.executable, *map(str, words)]
            processes.append(subprocess.Popen(command, stdin=stdin, stdout=out, stderr=err, env=environment))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def rig(dds_rig, tmp_path):
    policy = RelativePolicy(make_embodiment(), [0.02] * 6)
    return monitored(dds_rig({"start_pose": {"j1": 0.05}}, policy=policy, record_dir=str(tmp_path / "bags"))).activate()


def run_until(rig, condition):
    """At no more than a few times the pace of the wall clock."""
    rig.run_until(lambda: time.sleep(0.002) or condition(), within=120)


def groot_run(rig, *options):
    return "-m", "groot_thor_ros", "run", "pick up the cube", "--robot", rig.robot.path, *options


def test_trials_go_to_the_start_and_take_their_verdicts_from_a_pipe(rig, start, tmp_path):
    (tmp_path / "verdicts").write_text("\ufeffSuccess\r\nf\r\n")
    with (tmp_path / "verdicts").open() as verdicts:
        process = start(*groot_run(rig, "--trials", 3, "--timeout", 0.1, "--json"), stdin=verdicts)
    run_until(rig, lambda: process.poll() is not None)
    report = json.loads((tmp_path / "out").read_text())
    assert (process.returncode, report["trials"], report["success_rate"]) == (1, 2, 0.5)
    assert report["interval_95"] == [0.0945, 0.9055] and "no verdict can come" in (tmp_path / "err").read_text()
    bags = [read_bag(Path(trial["recording"])) for trial in report["results"]]
    assert [bag["/groot_policy/outcome"][-1].data for bag in bags] == ["success", "failure"]
    assert [bag["/groot_policy/action_chunk"][0].state[0] for bag in bags] == pytest.approx([0.05] * 2, abs=1e-3)


def test_a_terminal_gives_keys_and_ctrl_c_stops_the_arm_and_keeps_the_results(rig, start, tmp_path):
    keyboard, terminal = pty.openpty()
    process = start(*groot_run(rig, "--trials", 5, "--no-go-to-start"), stdin=terminal)

    def prompts(words):
        return (tmp_path / "err").read_text().count(words)

    run_until(rig, lambda: prompts("Running"))
    os.write(keyboard, b"xss")
    run_until(rig, lambda: prompts("press Enter"))
    assert rig.run(0.5).report["state"] == "idle"
    os.write(keyboard, b"\n")
    run_until(rig, lambda: prompts("Running") == 2)
    assert rig.run(0.3).controllers["arm"].velocity.any()
    process.send_signal(signal.SIGINT)
    run_until(rig, lambda: process.poll() is not None)
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, rig.report["cause"]) == (130, "cancelled") and not rig.controllers["arm"].velocity.any()
    assert (tmp_path / "out").read_text().endswith("1 of 1 succeeded: 100% (95% interval 21% to 100%)\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([" "], "the instruction is empty"),
        (["lift\udcff"], "UTF-8"),
        (["lift", "--timeout", "nan"], "timeout must be 0 or more"),
        (["lift", "--go-to-start"], "needs a start_pose"),
        (["lift", "--node", "no such"], "not a ROS name"),
    ],
)
def test_bad_input_is_named(capsys, tmp_path, words, cause):
    status, _, err = run(capsys, "run", *words, "--robot", write_robot(tmp_path))
    assert status == 2 and cause in err


def test_two_skills_take_turns_on_one_controller_and_run_finds_each_by_its_file(dds_rig, start, tmp_path):
    rig = monitored(dds_rig(policy=ScriptedPolicy(make_embodiment(), lambda t: 0.2))).activate()
    (tmp_path / "place").mkdir()
    robot_file = write_robot(tmp_path / "place")
    policy = ScriptedPolicy(make_embodiment(), lambda t: -0.1)
    rig.add_node(robot_file, policy, cli_args=["--ros-args", "-r", "__node:=place"])

    process = start(ROOT / "examples/two_skills.py", "/groot_policy", "pick", "/place", "put")
    run_until(rig, lambda: process.poll() is not None)
    assert process.returncode == 0 and (tmp_path / "out").read_text().count("settled") == 2
    assert np.nanmax(rig.references) == pytest.approx(0.2, abs=0.01)
    assert rig.position == pytest.approx([-0.1] * 6, abs=1e-3)

    process = start("-m", "groot_thor_ros", "run", "again", "--robot", robot_file, "--timeout", 0.2)
    run_until(rig, lambda: process.poll() is not None)
    assert (process.returncode, policy.calls[-1].observation.instruction) == (0, "again")
