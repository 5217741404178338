"""The vision towers: image patches in, the language model's image embeddings out."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from groot_thor_ros.checkpoint.architecture import VisionConfig
from groot_thor_ros.checkpoint.images import ImageSettings
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.block import Block
from groot_thor_ros.model.layers import (
    Attention,
    Collect,
    FeedForward,
    Linear,
    Norm,
    Projection,
    Rotary,
    rotation_table,
)
from groot_thor_ros.model.weights import Weights

EPSILON = 1e-6
CONNECTOR_EPSILON = 1e-5
ROPE_THETA = 10000.0


class _BlockNames(NamedTuple):
    """What a tower's checkpoint calls the layers of one block."""

    attention_norm: str
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str
    up: str
    down: str


_QWEN_NAMES = _BlockNames("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
_SIGLIP_NAMES = _BlockNames(
    "layer_norm1",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "layer_norm2",
    "mlp.fc1",
    "mlp.fc2",
)


def patchify(images: Tensor, config: VisionConfig) -> Tensor:
    """uint8 [frames, H, W, 3] to float32 [patches, (y, x, channel)]. Patches that merge into a token are adjacent.

    Values are (v - 128) / 128, which every 16-bit float holds exactly. The checkpoint's own
    normalisation is folded into the patch embedding.
    """
    cells = in_patch_order(images, config)
    patches = cells.new_empty(cells.shape, dtype=torch.float32)
    torch.add(torch.tensor(-1.0), cells, alpha=1 / 128, out=patches)  # Reorders, converts and scales in one pass.
    return patches.view(-1, config.patch**2 * 3)


def in_patch_order(images: Tensor, config: VisionConfig) -> Tensor:
    """A view of images [frames, H, W, 3] whose values come in the order of `patchify`."""
    frames, height, width, _ = images.shape
    side = config.patch
    merge = config.merge
    cells = images.reshape(frames, height // side // merge, merge, side, width // side // merge, merge, side * 3)
    return cells.permute(0, 1, 4, 2, 5, 3, 6)


class QwenVision(nn.Module):
    """N1.7's tower, from Qwen3-VL. The outputs of some inner blocks also reach the language model (DeepStack)."""

    position_grid: Tensor

    def __init__(self, backbone: Weights, config: VisionConfig, images: ImageSettings, output_width: int) -> None:
        super().__init__()
        self.config = config
        weights = backbone / "model.visual"
        width = config.width
        self.register_buffer("position_grid", weights.exact("pos_embed.weight", config.positions, width))
        patch = weights / "patch_embed.proj"
        # A still image fills every time slot alike, so their weights add up.
        kernel = patch.exact("weight", width, 3, config.temporal_patch, config.patch, config.patch).sum(2)
        self.patches = _patch_embedding(kernel.permute(0, 2, 3, 1), patch.exact("bias", width), images)
        self.blocks = nn.ModuleList(
            _block(weights / f"blocks.{index}", config, _QWEN_NAMES, Rotary(2 * config.heads, config.head_size))
            for index in range(config.layers)
        )
        merged_width = width * config.merge**2

        def merger(name: str, norm_width: int) -> FeedForward:
            up = weights.linear({f"{name}.linear_fc1": merged_width}, merged_width)
            down = weights.linear({f"{name}.linear_fc2": output_width}, merged_width)
            norm = weights.layer_norm(f"{name}.norm", norm_width, EPSILON)
            return FeedForward(norm, up, "gelu", down, is_branch=False)

        # The last merger normalises each patch, and the DeepStack mergers each group of merged patches.
        self.merger = merger("merger", width)
        self.deepstack = nn.ModuleList(
            merger(f"deepstack_merger_list.{index}", merged_width) for index in range(len(config.deepstack))
        )
        self.collect = Collect()

    def tables(self, frames: int, size: Size) -> tuple[Tensor, Tensor | None]:
        """The patches' position embeddings [patches, width] and RoPE table [patches, head size / 2, 2].

        Half of a patch's angles follow its row and half its column.
        """
        order = _patch_order(self.config, frames, size).to(self.position_grid.device)
        columns = size.width // self.config.patch
        quarter = self.config.head_size // 4
        frequencies = ROPE_THETA ** -(torch.arange(quarter, dtype=torch.float64, device=order.device) / quarter)
        angles = torch.cat([order[:, None] // columns * frequencies, order[:, None] % columns * frequencies], 1)
        positions = _resample_grid(self.position_grid, self.config, size, align_corners=True)
        return positions[order].contiguous(), rotation_table(angles)

    def forward(self, patches: Tensor, positions: Tensor, rotation: Tensor | None, frames: int) -> Tensor:
        """[1 + DeepStack outputs, image tokens, output width]: the embeddings, then what later layers add."""
        residual = positions
        _, branch = self.patches(patches)
        deepstack = []
        for index, block in enumerate(self.blocks):
            residual, branch = block(residual, branch, rotation=rotation, groups=frames)
            if index in self.config.deepstack:
                _, merged = self.deepstack[self.config.deepstack.index(index)](residual, branch)
                deepstack.append(merged)
        _, embeddings = self.merger(residual, branch)
        return self.collect([embeddings, *deepstack])


class EagleVision(nn.Module):
    """N1.6's tower, SigLIP2, and the connector that merges its patches into tokens."""

    position_grid: Tensor

    def __init__(self, backbone: Weights, config: VisionConfig, images: ImageSettings, output_width: int) -> None:
        super().__init__()
        self.config = config
        weights = backbone / "vision_model.vision_model"
        width = config.width
        grid = weights.exact("embeddings.position_embedding.weight", config.positions, width)
        self.register_buffer("position_grid", grid)
        kernel, bias = weights.affine("embeddings.patch_embedding", width, config.patch**2 * 3)
        self.patches = _patch_embedding(kernel.unflatten(1, (config.patch, config.patch, 3)), bias, images)
        self.blocks = nn.ModuleList(
            _block(weights / f"encoder.layers.{index}", config, _SIGLIP_NAMES, None) for index in range(config.layers)
        )
        self.norm = weights.layer_norm("post_layernorm", width, EPSILON)

        def by_patch(x: Tensor) -> Tensor:
            """Reorders the last axis from the checkpoint's (channel, patch) to (patch, channel)."""
            return x.unflatten(-1, (width, -1)).transpose(-1, -2).flatten(-2)

        connector = backbone / "mlp1"
        merged_width = width * config.merge**2
        scale = by_patch(connector.exact("0.weight", merged_width))
        shift = by_patch(connector.exact("0.bias", merged_width))
        up = connector.linear({"1": output_width}, merged_width)
        self.merger = FeedForward(
            Norm("layer", scale, shift, CONNECTOR_EPSILON),
            Linear(by_patch(up.weight), up.bias),
            "gelu",
            connector.linear({"3": output_width}, output_width),
            is_branch=False,
        )

    def tables(self, frames: int, size: Size) -> tuple[Tensor, Tensor | None]:
        """The patches' position embeddings [patches, width]. This tower has no RoPE table."""
        order = _patch_order(self.config, frames, size).to(self.position_grid.device)
        return _resample_grid(self.position_grid, self.config, size, antialias=True)[order].contiguous(), None

    def forward(self, patches: Tensor, positions: Tensor, rotation: Tensor | None, frames: int) -> Tensor:
        """The embeddings, [1, image tokens, output width]."""
        residual = positions
        _, branch = self.patches(patches)
        for block in self.blocks:
            residual, branch = block(residual, branch, groups=frames)
        _, normalized = self.norm(residual, branch)
        _, embeddings = self.merger(normalized)
        return embeddings[None]


def _patch_order(config: VisionConfig, frames: int, size: Size) -> Tensor:
    """For each patch of `patchify`, its row-major index within its frame: int64 [patches]."""
    rows = size.height // config.patch
    columns = size.width // config.patch
    row_major = torch.arange(rows * columns).view(-1, config.merge, columns // config.merge, config.merge)
    return row_major.transpose(1, 2).flatten().repeat(frames)


def _resample_grid(table: Tensor, config: VisionConfig, size: Size, **interpolation: Any) -> Tensor:
    """The square position table stretched bilinearly over one frame: [patches in row-major order, width]."""
    side = math.isqrt(config.positions)
    patches = size.height // config.patch, size.width // config.patch
    sampled = functional.interpolate(table.T.reshape(1, -1, side, side), patches, mode="bilinear", **interpolation)
    return sampled.flatten(2)[0].T


def _patch_embedding(kernel: Tensor, bias: Tensor, images: ImageSettings) -> Projection:
    """`kernel` [width, y, x, channel] takes (v / 255 - mean) / std. The result takes (v - 128) / 128 instead."""
    kernel = kernel / kernel.new_tensor(images.grid.std)
    bias = bias + (kernel * (128 / 255 - kernel.new_tensor(images.grid.mean))).sum((1, 2, 3))
    return Projection(Norm(), Linear((kernel * (128 / 255)).flatten(1).contiguous(), bias))


def _block(weights: Weights, config: VisionConfig, names: _BlockNames, rotary: Rotary | None) -> Block:
    width = config.width
    qkv = weights.linear(dict.fromkeys(names.qkv, 3 * width // len(names.qkv)), width)
    return Block(
        Projection(weights.layer_norm(names.attention_norm, width, EPSILON), qkv, rotary),
        Attention(config.head_size, weights.linear({names.out: width}, width)),
        FeedForward(
            weights.layer_norm(names.mlp_norm, width, EPSILON),
            weights.linear({names.up: config.mlp_width}, width),
            "gelu_tanh",
            weights.linear({names.down: width}, config.mlp_width),
        ),
    )
