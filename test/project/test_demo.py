import json

import numpy as np
import pytest
from support.commands import LOOPBACK, python, run

from groot_thor_ros.demo import scenario
from groot_thor_ros.demo.world import Follower


@pytest.fixture
def demo_with(capsys, monkeypatch):
    """Runs the demo in this process, on a scenario that `change` has altered."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name, value in {**LOOPBACK, "FASTRTPS_DEFAULT_PROFILES_FILE": ""}.items():
        monkeypatch.setenv(name, value)
    make = scenario.random_policy_on_sketch_arm

    def demo(change):
        monkeypatch.setattr(scenario, "random_policy_on_sketch_arm", lambda *arguments: change(make(*arguments)))
        return run(capsys, "demo", "--seconds", 60)

    return demo


def test_the_demo_moves_the_arm_and_stops_it(tmp_path):
    result = python("-m", "groot_thor_ros", "demo", "--seconds", 1, "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["ok"], report["weights"], report["fault"]) == (True, "random", None)
    assert report["trajectories"] > 1
    assert list(tmp_path.iterdir()) == []


def test_a_blocked_start_fails_the_demo(demo_with):
    def far_away(made):
        made.world.positions = lambda: np.full(4, 50.0)
        return made

    status, out, _ = demo_with(far_away)
    assert status == 1
    assert "FAILED  arm moved" in out
    assert "outside_training_range" in out


def test_a_node_that_does_not_configure_fails_the_demo(demo_with):
    def without_weights(made):
        (made.robot_file.parent / "checkpoint/model.safetensors").unlink()
        return made

    status, _, err = demo_with(without_weights)
    assert status == 1
    assert "model.safetensors is missing" in err


def test_the_follower_bridges_from_where_it_is_and_holds_the_end():
    follower = Follower(np.array([1.0, 5.0]))
    follower.follow(10.0, np.array([9.0, 11.0, 12.0]), np.array([[-9.0], [3.0], [4.0]]), [0])
    assert [follower.at(now).tolist() for now in (10.0, 10.5, 11.5, 99.0)] == [[1, 5], [2, 5], [3.5, 5], [4, 5]]
    follower.follow(10.5, np.array([11.5]), np.array([[7.0, 0.0]]), [1, 0])
    assert follower.at(11.0).tolist() == [1, 6]
