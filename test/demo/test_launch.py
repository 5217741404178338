"""demo.launch.py under the real `ros2 launch`, where ROS 2 is installed and this package is built."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from support.commands import LOOPBACK

pytestmark = pytest.mark.skipif(not shutil.which("ros2"), reason="needs the ros2 command")


def test_it_plays_an_episode_and_then_takes_a_typed_instruction(tmp_path):
    log, environment = tmp_path / "log", os.environ | LOOPBACK | {"ROS_LOG_DIR": str(tmp_path), "PYTHONUNBUFFERED": "1"}

    def wait_for(text):
        while text not in log.read_text():
            assert launch.poll() is None, log.read_text()
            time.sleep(0.1)

    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "cwd": tmp_path, "env": environment}
        command = ["ros2", "launch", "groot_thor_ros", "demo.launch.py", "episodes:=1"]
        launch = subprocess.Popen(command, start_new_session=True, **options)
        try:
            wait_for("Your turn")
            words = "/demo/groot_policy/instruction", "std_msgs/msg/String", "data: fetch the red box"
            subprocess.run(["ros2", "topic", "pub", "--once", *words], check=True, **options)
            wait_for("fetch the red box:")
        finally:
            if launch.poll() is None:
                os.killpg(launch.pid, signal.SIGINT)
            launch.wait()
    assert "lifted the red cube" in log.read_text()
    assert log.read_text().count("finished cleanly") == 2
    assert (tmp_path / "groot_demo/demo.gif").is_file()
