"""Running `groot_thor` in this process, and in one of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.domain import DOMAIN

from groot_thor_ros.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_DOMAIN_ID": str(DOMAIN)}


def run(capsys, *words):
    """The exit status, and what was printed on each stream."""
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def run_json(capsys, *words):
    status, out, err = run(capsys, *words, "--json")
    assert status != 2, err
    return status, json.loads(out)


def python(*words, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, cwd=cwd, env=os.environ | LOOPBACK | environment
    )
