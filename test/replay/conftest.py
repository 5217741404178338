import json

import pytest
from support.recordings import write_bag, write_robot

from groot_thor_ros.cli.main import main


@pytest.fixture(scope="session")
def robot(tiny_checkpoint, tmp_path_factory):
    return write_robot(tmp_path_factory.mktemp("robot") / "robot.yaml", tiny_checkpoint, scale=1.5)


@pytest.fixture(scope="session")
def bag(tmp_path_factory):
    return write_bag(tmp_path_factory.mktemp("bag") / "bag", commands=True)


@pytest.fixture
def command(capsys):
    """Runs `groot_thor replay`, and gives its exit status, standard output and standard error."""

    def run(*words):
        try:
            status = main(["replay", *map(str, words)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def replay(command):
    """The JSON of a replay that must succeed."""

    def run(*words):
        status, out, err = command(*words, "--json")
        assert status == 0, err
        return json.loads(out)

    return run
