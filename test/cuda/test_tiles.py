"""Whatever the autotuner may choose gives the same bits."""

import pytest
import torch
from support.kernel_layers import fused, layer_norm, linear, quantized, random, values
from support.kernels import DEVICE, GPU, OLDER_GPU, THOR_LIKE_GPU, launcher

from groot_thor_ros.backends.triton import tiles
from groot_thor_ros.model.block import Block
from groot_thor_ros.model.layers import Attention, FeedForward, Norm, Projection, Rotary


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def every_candidate(using):
    """Steps through the candidates of all settings of all kernels together, after they have run once."""
    tunables = using.configs.tunables.values()
    for index in range(1, max(len(candidates) for tunable in tunables for candidates in tunable.space.values())):
        for tunable in tunables:
            for setting, candidates in tunable.space.items():
                tunable.config[setting] = candidates[index % len(candidates)]
        yield [tunable.config for tunable in tunables]


@pytest.mark.parametrize("kind", ["bf16", "fp8", "int8 rows", "int4 static", "int4 rows"])
def test_tuning_cannot_change_a_result(kind, monkeypatch):
    monkeypatch.setattr(tiles, "_WORTH_TUNING", 0)
    rows = 150 if DEVICE.type == "cuda" else 70
    width = 512 if DEVICE.type == "cuda" else 128
    heads = width // 128
    layer = Block(
        Projection(layer_norm(width), linear(3 * width, width), Rotary(2 * heads, 128, 1 + random(2 * heads, 128) / 4)),
        Attention(128, linear(width, width), causal=True),
        FeedForward(layer_norm(width), linear(2 * 144, width), "swiglu", linear(width, 144)),
    )
    inputs = random(rows, width), None
    rotation = random(rows, 64, 2).half()
    using = launcher()
    ours = fused(layer if kind == "bf16" else quantized(layer, kind, *inputs, rotation=rotation), using)
    expected = values(ours(*inputs, rotation=rotation)[1])
    tried = 0
    for configs in every_candidate(using):
        assert torch.equal(values(ours(*inputs, rotation=rotation)[1]), expected), configs
        tried += 1
    assert tried >= 3


@pytest.mark.parametrize("gpu", [GPU, OLDER_GPU, THOR_LIKE_GPU], ids=["this GPU", "as for an older one", "as for Thor"])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "int4 rows"])
@pytest.mark.parametrize("outputs", [96, 80], ids=["whole tiles", "a part tile"])
def test_every_kind_of_tile_gives_the_same_bits(gpu, kind, outputs):
    residual = random(70, 1024)
    layer = Projection(Norm(), linear(outputs, 1024))
    using = launcher(gpu)
    ours = fused(layer if kind == "bf16" else quantized(layer, kind, residual), using)
    expected = ours(residual)[1]
    _, tunable = using.configs.tunables.values()  # The first is the norm's.
    for tma in ["both", "weights", "neither"] if gpu.has_tma else ["neither"]:
        for rows, width, swap in [(64, 48, kind.startswith("int4")), (96, 64, True), (16, 128, True)]:
            tunable.config["tile"] = tiles.Tile(rows, width, split_k=1, warps=4, swap=swap)
            tunable.config["tma"] = tma
            assert torch.equal(ours(residual)[1], expected), tunable.config
    if kind.startswith("int4") and gpu.has_wgmma:
        for width, warps in [(64, 4), (128, 8)]:
            tunable.config["tile"] = tiles.Tile(48, width, split_k=1, warps=warps, swap=True, chunks=2)
            assert torch.equal(ours(residual)[1], expected)
