"""The launch file under the real `ros2 launch`, where ROS 2 is installed and this package is built."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from support.commands import LOOPBACK
from support.recordings import write_robot

pytestmark = pytest.mark.skipif(not shutil.which("ros2"), reason="needs the ros2 command")


@pytest.fixture
def launch(tmp_path, tiny_checkpoint):
    write_robot(tmp_path / "robot.yaml", tiny_checkpoint)
    log = tmp_path / "log"

    @contextmanager
    def run(*arguments, until=None):
        with log.open("w") as output:
            command = ["ros2", "launch", "groot_thor_ros", "policy.launch.py", *arguments]
            environment = os.environ | LOOPBACK | {"ROS_LOG_DIR": str(tmp_path), "PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=tmp_path, env=environment, start_new_session=True
            )
        try:
            while process.poll() is None and not (until and until in log.read_text()):
                time.sleep(0.1)
            yield process, log.read_text
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # As Ctrl-C in a terminal does.
            process.wait()

    return run


def test_it_activates_with_the_parameters_in_any_namespace(launch, tmp_path):
    (tmp_path / "params.yaml").write_text(json.dumps({"groot_policy": {"ros__parameters": {"dry_run": True}}}))
    with launch("robot:=robot.yaml", "params_file:=params.yaml", "namespace:=left", until="idle") as (process, log):
        assert "[left.groot_policy]: configured" in log()
        assert "Dry run" in log()
    assert process.returncode == 0
    assert "finished cleanly" in log()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give robot:=FILE"),
        (["robot:=robot.yaml", "params_file:=absent.yaml"], "cannot read absent.yaml"),
        (["robot:=absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_a_failure_ends_the_launch(launch, arguments, cause):
    with launch(*arguments) as (process, log):
        assert process.returncode == 1
        assert cause in log()
