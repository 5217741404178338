"""Versions, the GPU, ROS, and a Jetson's power mode and clocks."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import torch

from groot_thor_ros import __version__
from groot_thor_ros.bundle.machine import HARDWARE_FORMATS, find_gpu
from groot_thor_ros.doctor.check import Check, attempt
from groot_thor_ros.trt.library import tensorrt


def check_machine() -> Iterator[Check]:
    libraries = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, np, cv2))
    yield Check("versions", "ok", f"groot_thor_ros {__version__}, Python {platform.python_version()}, {libraries}")
    yield from check_jetson()
    yield from _check_gpu()
    yield from _check_ros()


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


def _check_gpu() -> Iterator[Check]:
    if (gpu := find_gpu()) is None:
        cause = "torch finds none" if torch.version.cuda else "this torch is built without CUDA"
        yield Check("gpu", "warn", f"{cause}, so only the torch back end runs, on the CPU")
        return
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(gpu.device))
    yield Check(
        "gpu",
        "ok",
        f"{gpu.name}, compute capability {gpu.capability_text}, CUDA {torch.version.cuda}, "
        f"{free:.1f} of {total:.1f} GiB free; has {', '.join(filter(gpu.has, HARDWARE_FORMATS))}",
    )
    yield attempt("cuda back end", _triton, otherwise="warn")
    yield attempt("tensorrt back end", lambda: f"TensorRT {tensorrt().__version__}", otherwise="warn")


def _triton() -> str:
    from groot_thor_ros.cuda.backend import cuda_device

    cuda_device()
    import triton

    return f"Triton {triton.__version__}"


def _check_ros() -> Iterator[Check]:
    if not find_spec("rclpy"):
        yield Check("ros", "warn", "rclpy is not found, so the node cannot run: source ROS 2's setup.bash")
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
