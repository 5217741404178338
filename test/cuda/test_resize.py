"""The resize kernel against OpenCV and torch."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.kernels import DEVICE

from groot_thor_ros.backends.triton.kernels import resize
from groot_thor_ros.checkpoint.images import ImageSettings, KeepAspect, Stretch, TokenGrid, Window
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.pixels import apply_steps
from groot_thor_ros.model.vision import patchify


def settings(side, letterbox=False, stretch=False):
    target = Size(side + 16, side)
    stretched = Stretch(target, Window(10, 4, Size(side - 3, side - 8)), target, "bilinear")
    grid = TokenGrid(32, side**2, 4096**2, "bicubic", (), ())
    return ImageSettings(letterbox, stretched if stretch else KeepAspect(side, 0.95), grid)


def difference(size, image_settings, monkeypatch):
    """Of each value of the patches, in steps of a byte."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(resize, "BLOCK", 1 << 16)
    frames = np.random.default_rng(size).integers(0, 256, (2, size.height, size.width, 3), dtype=np.uint8)
    frames[1] = np.where(frames[1] > 127, 255, 0)  # Hard edges make the cubic filter overshoot.
    steps = image_settings.steps(size)
    vision = SimpleNamespace(patch=image_settings.token_side // 2, merge=2)
    expected = patchify(torch.from_numpy(np.stack([apply_steps(frame, steps) for frame in frames])), vision)
    ours = torch.full_like(expected, torch.nan, device=DEVICE)
    resize.PatchMaker(size, steps, vision, DEVICE)(torch.from_numpy(frames).to(DEVICE), ours)
    return 128 * (ours.cpu() - expected).abs()


@pytest.mark.parametrize(
    "size", [(256, 256), (640, 480), (320, 180), (512, 512), (768, 768), (1280, 720), (1920, 1080)], ids=str
)
def test_usual_cameras(size, monkeypatch):
    assert difference(Size(*size), settings(256), monkeypatch).max() <= 1


@pytest.mark.parametrize(
    ("size", "letterbox"),
    [
        ((640, 480), False),
        ((320, 180), False),
        ((701, 333), True),
        pytest.param((1280, 720), False, marks=pytest.mark.gpu),
        pytest.param((1920, 1080), True, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_lerobots_bicubic_stretch(size, letterbox, monkeypatch):
    square = Size(256, 256)
    geometry = Stretch(square, Window(13, 13, Size(230, 230)), square, "bicubic")
    assert difference(Size(*size), replace(settings(256, letterbox), geometry=geometry), monkeypatch).max() <= 1


@pytest.mark.parametrize("seed", range(16))
def test_odd_sizes_and_settings(seed, monkeypatch):
    size = Size(*np.random.default_rng(seed).integers(17, 300, 2).tolist())
    gap = difference(size, settings(64, letterbox=seed % 2, stretch=seed % 4 > 1), monkeypatch)
    assert gap.max() <= 1
    assert gap.mean() < 1e-3


@pytest.mark.parametrize("size", [(320, 180), (77, 91)], ids=str)
def test_pillows_filter(size, monkeypatch):
    eagle = replace(settings(96, letterbox=True), grid=TokenGrid(28, 1, 4096**2, "pillow", (), ()))
    assert difference(Size(*size), eagle, monkeypatch).max() <= 1


def test_a_crop_alone(monkeypatch):
    only_crop = replace(settings(64, letterbox=True), geometry=KeepAspect(64, 1.0))
    assert difference(Size(64, 41), only_crop, monkeypatch).max() == 0
