"""Qwen3-VL's vision tower: image patches to the language model's image embeddings."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from groot_thor_ros.core.architecture import VisionConfig
from groot_thor_ros.core.images import ImageSettings
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.block import Block
from groot_thor_ros.model.layers import Attend, FeedForward, Linear, Norm, Project, Rotary
from groot_thor_ros.model.weights import Weights

EPSILON = 1e-6
ROPE_THETA = 10000.0


def patchify(images: Tensor, config: VisionConfig) -> Tensor:
    """uint8 [frames, H, W, 3] to float32 [patches, (y, x, channel)], in the order that mergers join them.

    Values are (v - 128) / 128, which every 16-bit float holds exactly. The checkpoint's own
    normalisation is folded into the patch embedding.
    """
    frames, height, width, _ = images.shape
    side, merge = config.patch, config.merge
    cells = images.reshape(frames, height // side // merge, merge, side, width // side // merge, merge, side * 3)
    patches = cells.permute(0, 1, 4, 2, 5, 3, 6).to(torch.float32, memory_format=torch.contiguous_format)
    return patches.view(-1, side * side * 3) / 128 - 1


class Vision(nn.Module):
    position_grid: Tensor

    def __init__(self, weights: Weights, config: VisionConfig, images: ImageSettings, output_width: int) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("position_grid", weights.exact("pos_embed.weight", config.positions, config.width))
        self.patches = Project(Norm(), _patch_embedding(weights / "patch_embed.proj", config, images))
        self.blocks = nn.ModuleList(_block(weights / f"blocks.{i}", config) for i in range(config.layers))
        self.merger = _merger(weights / "merger", config, config.width, output_width)
        self.deepstack = nn.ModuleList(
            _merger(weights / f"deepstack_merger_list.{i}", config, config.width * config.merge**2, output_width)
            for i in range(len(config.deepstack))
        )

    def tables(self, frames: int, size: Size) -> tuple[Tensor, Tensor]:
        """For every patch: its position embedding [patches, width], and its rotation."""
        config, device = self.config, self.position_grid.device
        rows, columns, side = size.height // config.patch, size.width // config.patch, math.isqrt(config.positions)
        raster = torch.arange(rows * columns).view(-1, config.merge, columns // config.merge, config.merge)
        order = raster.transpose(1, 2).flatten().repeat(frames).to(device)
        grid = self.position_grid.T.reshape(1, -1, side, side)
        sampled = functional.interpolate(grid, (rows, columns), mode="bilinear", align_corners=True)
        quarter = config.head_size // 4
        frequencies = ROPE_THETA ** -(torch.arange(quarter, dtype=torch.float64, device=device) / quarter)
        angles = torch.cat([(order // columns)[:, None] * frequencies, (order % columns)[:, None] * frequencies], 1)
        return sampled.flatten(2)[0].T[order].contiguous(), torch.stack([angles.cos(), angles.sin()], -1).float()

    def forward(self, patches: Tensor, positions: Tensor, rotation: Tensor, frames: int) -> Tensor:
        """[1 + DeepStack outputs, image tokens, output width]: the embeddings, then what later layers add."""
        stream, (_, update) = positions, self.patches(patches)
        deep = {}
        for index, block in enumerate(self.blocks):
            stream, update = block(stream, update, rotation=rotation, groups=frames)
            if index in self.config.deepstack:
                _, deep[index] = self.deepstack[self.config.deepstack.index(index)](stream, update)
        return torch.stack([self.merger(stream, update)[1], *deep.values()])


def _patch_embedding(weights: Weights, config: VisionConfig, images: ImageSettings) -> Linear:
    """A still image fills every time slot alike, so their weights add up."""
    weight = weights.exact("weight", config.width, 3, config.temporal_patch, config.patch, config.patch)
    weight = weight.sum(2).permute(0, 2, 3, 1) / weight.new_tensor(images.std)
    bias = weights.exact("bias", config.width) + (weight * (128 / 255 - weight.new_tensor(images.mean))).sum((1, 2, 3))
    return Linear((weight * (128 / 255)).flatten(1).contiguous(), bias)


def _block(weights: Weights, config: VisionConfig) -> Block:
    width = config.width
    return Block(
        Project(
            weights.layer_norm("norm1", width, EPSILON),
            weights.linear({"attn.qkv": 3 * width}, width),
            Rotary(2 * config.heads, config.head_size),
        ),
        Attend(config.head_size, weights.linear({"attn.proj": width}, width)),
        FeedForward(
            weights.layer_norm("norm2", width, EPSILON),
            weights.linear({"mlp.linear_fc1": config.mlp_width}, width),
            "gelu_tanh",
            weights.linear({"mlp.linear_fc2": width}, config.mlp_width),
        ),
    )


def _merger(weights: Weights, config: VisionConfig, norm_width: int, output_width: int) -> FeedForward:
    joined = config.width * config.merge**2
    return FeedForward(
        weights.layer_norm("norm", norm_width, EPSILON),
        weights.linear({"linear_fc1": joined}, joined),
        "gelu",
        weights.linear({"linear_fc2": output_width}, joined),
        residual=False,
    )
