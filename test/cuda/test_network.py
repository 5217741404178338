"""The whole path of the cuda back end but its graph, so that it also runs without a GPU."""

import numpy as np
import pytest
import torch
from support.checkpoints import edit
from support.kernels import DEVICE, launcher

from groot_thor_ros import load_policy
from groot_thor_ros.backends.eager import EagerBackend
from groot_thor_ros.backends.triton.backend import bind_for_kernels
from groot_thor_ros.backends.triton.kernels.copy import copy
from groot_thor_ros.backends.triton.layers import fuse
from groot_thor_ros.backends.triton.staging import FrameStaging, StateStaging
from groot_thor_ros.checkpoint.spec import read_spec
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.network import load_network
from groot_thor_ros.model.synthetic import write_checkpoint


@pytest.mark.parametrize(("size", "strict"), [("tiny", False), ("tiny", True), ("tiny-n1.6", False)])
def test_from_camera_frames_to_the_action(size, strict, tmp_path):
    write_checkpoint(tmp_path, size=size)
    edit(tmp_path / "config.json", strict_action_padding_mask=strict)
    edit(tmp_path / "processor_config.json", "processor_kwargs", strict_action_padding_mask=strict)
    reference = load_policy(tmp_path, embodiment="new_embodiment", backend="torch", denoising_steps=1)
    spec, request = reference.spec, reference.encode(reference.example({"front": (70, 70), "wrist": (90, 90)}), seed=0)
    network = load_network(spec, DEVICE, torch.bfloat16)
    shape, expected = EagerBackend(spec, network, DEVICE, capacities=[24]).inputs(request)

    frames, numbers = FrameStaging(spec, request.sizes, DEVICE), StateStaging(spec, DEVICE)
    frames.write(request.frames)
    numbers.write(request)
    inputs = numbers.inputs(frames.patches(), expected.text)
    assert (inputs.patches - expected.patches).abs().max() <= 1 / 128

    fuse(network, launcher())
    action = bind_for_kernels(network, shape)(inputs).cpu().numpy()
    assert np.std(action - reference.backend.run(request)) < 0.01


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:480, :640],
        lambda x: x[:480, :640, ::-1],
        lambda x: x[::-1, ::2][:480],
        lambda x: np.asfortranarray(x[:480, :640]),
        lambda x: np.broadcast_to(x[:480, :640, :1], (480, 640, 3)),
    ],
    ids=["padded rows", "channels reversed", "flipped and thinned", "by columns", "grey and read-only"],
)
@pytest.mark.parametrize("height", [100, 480], ids=["small", "large"])
def test_frames_of_any_layout_are_staged_unchanged(tiny_checkpoint, view, height):
    frame = view(np.random.default_rng(0).integers(0, 256, (500, 1280, 3), dtype=np.uint8))[:height]
    frames = FrameStaging(read_spec(tiny_checkpoint, embodiment="new_embodiment"), (Size.of(frame),), DEVICE)
    frames.write([frame])
    np.testing.assert_array_equal(frames._slots[0], frame)


@pytest.mark.parametrize("words", [1, 511, 512, 40 * 132])
def test_a_copy_to_the_host_is_exact_and_writes_nothing_beyond_its_end(words):
    source = torch.randint(-(2**31), 2**31, (words,), dtype=torch.int32, device=DEVICE)
    pinned = torch.zeros(words + 600, dtype=torch.int32, pin_memory=DEVICE.type == "cuda")
    copy(source.view(torch.float32), pinned[:words].view(torch.float32))
    expected = source.cpu()  # This waits for the copy too.
    assert torch.equal(pinned[:words], expected)
    assert not pinned[words:].any()
