"""What the launch files share, which needs no `ros2` command."""

import pytest

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.ros.launching import refuse_strays


def test_only_arguments_that_nobody_reads_are_refused(monkeypatch):
    monkeypatch.setattr("sys.argv", ["ros2", "launch", "groot_thor_ros", "demo.launch.py"])
    words = ["seed:=a:=b", "launch-prefix:=taskset -c 2", "emulate_tty:=true", "sead:=1"]
    with pytest.raises(InputError, match="no argument 'sead'; did you mean 'seed'"):
        refuse_strays("/share/demo.launch.py", words, ["seed"])
    refuse_strays("/share/included.launch.py", words, ["seed"])
