"""Versions, ROS, and a Jetson's power mode and clocks."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from groot_thor_ros import __version__
from groot_thor_ros.core.errors import BackendError
from groot_thor_ros.doctor.check import Check, attempt, library, require_ros


def check_versions(infers: bool) -> Check:
    """A machine that leaves inference to a server needs no torch."""

    def versions() -> str:
        names = ["numpy", "cv2"] + ["torch"] * bool(infers and find_spec("torch"))
        libraries = ", ".join(f"{name} {library(name, 'install it again').__version__}" for name in names)
        return f"groot_thor_ros {__version__}, Python {platform.python_version()}, {libraries}"

    return attempt("versions", versions)


def check_hardware(infers: bool) -> Iterator[Check]:
    yield from check_jetson()
    if infers and find_spec("torch"):
        from groot_thor_ros.doctor.gpu import check_gpu

        yield from check_gpu()
    elif infers:
        yield Check("gpu", "warn", "torch is not installed, so only a policy on a server (tcp://) can run")


def check_jetson(root: Path = Path("/")) -> Iterator[Check]:
    """Nothing on other machines."""
    release = root / "etc/nv_tegra_release"
    if not release.exists():
        return
    found = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", release.read_text())
    jetpack = _output("dpkg-query", "--show", "--showformat=${Version}", "nvidia-jetpack") or "package not installed"
    yield Check("jetson", "ok", f"Jetson Linux {'.'.join(found.groups()) if found else 'unknown'}, JetPack {jetpack}")

    mode = re.search(r"Power Mode: *(\S+)", _output("nvpmodel", "-q"))
    if mode and mode[1].startswith("MAXN"):
        yield Check("power mode", "ok", mode[1])
    else:
        said = mode[1] if mode else "unknown, as `nvpmodel -q` did not tell"
        yield Check("power mode", "warn", f"{said}. For full speed, choose MAXN with `sudo nvpmodel -m`")

    devfreq = root / "sys/class/devfreq"
    for gpu in (*devfreq.glob("gpu-gpc-*"), *devfreq.glob("*.gpu")):  # Thor's name, and Orin's.
        low, high = (int((gpu / f"{end}_freq").read_text()) // 10**6 for end in ("min", "max"))
        if low == high:
            yield Check("clocks", "ok", f"the GPU is held at {high} MHz")
        else:
            yield Check("clocks", "warn", f"the GPU ranges from {low} to {high} MHz. `sudo jetson_clocks` holds it")


def check_ros() -> Iterator[Check]:
    try:
        require_ros()
    except BackendError as error:
        yield Check("ros", "warn", f"the node cannot run, as {error}")
        return
    domain, reach = os.environ.get("ROS_DOMAIN_ID", "0"), os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE", "SUBNET")
    yield Check("ros", "ok", f"domain {domain}, discovery range {reach}")
    if not find_spec("groot_thor_ros.msg"):
        yield Check("messages", "warn", "not built, so there is no ~/status or ~/action_chunk: build with colcon")


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
