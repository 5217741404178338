import json
import sys
from types import SimpleNamespace

import pytest
import torch
from support.engines import varied_observations

from groot_thor_ros.backends.eager import EagerBackend
from groot_thor_ros.backends.gpu import Gpu
from groot_thor_ros.backends.tensorrt import builder
from groot_thor_ros.backends.tensorrt.compiler import compile_engine
from groot_thor_ros.checkpoint.metadata import open_checkpoint
from groot_thor_ros.checkpoint.policy import Policy
from groot_thor_ros.checkpoint.spec import read_spec
from groot_thor_ros.cli.main import main
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.network import load_network
from groot_thor_ros.model.synthetic import write_checkpoint
from groot_thor_ros.quant.accuracy import seeded_requests
from groot_thor_ros.quant.calibration import calibrate


@pytest.fixture(scope="session")
def tiny(tiny_checkpoint):
    """The tiny arm in float32, calibrated. Tests leave its network as they found it."""
    return _calibrated(tiny_checkpoint)


@pytest.fixture(scope="session")
def tiny_n16(tmp_path_factory):
    return _calibrated(write_checkpoint(tmp_path_factory.mktemp("n16"), size="tiny-n1.6"))


@pytest.fixture(params=["tiny", "tiny-n1.6"])
def either(request):
    """The same for each version of GR00T."""
    return request.getfixturevalue("tiny" if request.param == "tiny" else "tiny_n16")


def _calibrated(checkpoint):
    spec = read_spec(checkpoint, embodiment="new_embodiment")
    network = load_network(spec, compact=True)
    policy, sizes = Policy(spec, EagerBackend(spec, network)), {"front": Size(64, 48), "wrist": Size(64, 48)}
    observations = varied_observations(policy, sizes, 4)
    seen = seeded_requests(policy, varied_observations(policy, sizes, 8, 100), 100)
    return SimpleNamespace(
        spec=spec,
        network=network,
        policy=policy,
        sizes=sizes,
        seen=seen,
        calibration=calibrate(network, seen),
        observations=observations,
        requests=seeded_requests(policy, observations),
    )


@pytest.fixture
def on_gpu(monkeypatch):
    """Makes builds and loads see a GPU of that name, while torch computes on the CPU."""

    def pretend(name, capability):
        gpu = name and Gpu(name, capability, torch.device("cpu"), processors=20, shared_bytes=227 << 10)
        monkeypatch.setattr("groot_thor_ros.backends.gpu._query_gpu", lambda: gpu)

    if torch.cuda.is_available():  # Triton's interpreter is then off, and only that runs a kernel on the CPU.
        monkeypatch.setattr("groot_thor_ros.backends.triton.probe.run_kernel", lambda device: True)
    return pretend


@pytest.fixture
def double(monkeypatch, tmp_path):
    """Puts the double in TensorRT's place, and gives its record and switches. It compiles in this process."""
    from support import tensorrt_double

    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_double)
    monkeypatch.setattr(builder, "compile_in_child", lambda job, environment, show: compile_engine(job, show))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("groot_thor_ros.bundle.build._TIMED_CALLS_ON_GPU", 1)
    return tensorrt_double._reset()


@pytest.fixture
def thor(double, on_gpu):
    """A Thor whose TensorRT is the double."""
    on_gpu("NVIDIA Thor", (11, 0))
    return double


@pytest.fixture
def real_gpu(double, monkeypatch):
    """This machine's GPU, on which the double runs real kernels. Its events also tell when CUDA graphs are freed."""
    reset = torch.cuda.CUDAGraph.reset

    def noting(graph):
        double.events.append("free graph")
        reset(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", noting)
    double.gpu = True
    return double


@pytest.fixture(scope="session")
def recording(tiny_checkpoint, tmp_path_factory):
    from support.recordings import write_dataset

    folder = tmp_path_factory.mktemp("recording")
    write_dataset(folder, open_checkpoint(tiny_checkpoint).embodiment("new_embodiment"), codec="png")
    return folder


@pytest.fixture
def command(capfd, caplog, monkeypatch):
    """Runs `groot_thor build --json`: its status, its result, and all that it told the user."""
    monkeypatch.setattr("groot_thor_ros.bundle.build._TIMED_CALLS", 1)

    def run(*words):
        caplog.clear()
        status = main(["build", *map(str, words), "--json"])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, result=json.loads(out or "null"), said=caplog.text + err)

    return run


@pytest.fixture
def build(command, tiny_checkpoint, recording, tmp_path):
    """Builds the tiny arm into `build.output`, on a few frames. Later words override earlier ones."""

    def run(*words, checkpoint=tiny_checkpoint):
        data = "--calibration", recording, "--calibration-frames", 4, "--verification-frames", 2
        return command(checkpoint, "--embodiment", "new_embodiment", "--output", run.output, *data, *words)

    run.output = tmp_path / "bundle"
    return run
