"""The model's layers, computed by kernels. Each has the `forward` of the layer that it replaces.

A branch is the partial sums [splits of K, rows, width] of a GEMM, and a residual stream may be `GatheredRows`.
"""

import re
from itertools import pairwise

from torch import Tensor, nn

from groot_thor_ros.backends.triton.kernels.attention import KeyValues, attention, key_block
from groot_thor_ros.backends.triton.kernels.norm import GatheredRows, norm
from groot_thor_ros.backends.triton.launcher import Launcher
from groot_thor_ros.backends.triton.linear import Gemm
from groot_thor_ros.backends.triton.operands import FLOAT32, Operand, OperandFormat
from groot_thor_ros.model.block import Block
from groot_thor_ros.model.layers import (
    Attention,
    Collect,
    EulerStep,
    FeedForward,
    Gather,
    Norm,
    Projection,
    Step,
    at_step,
)

Residual = Tensor | GatheredRows


class FusedLayer(nn.Module):
    """`name` is the same for the layer in every block of a stack."""

    def __init__(self, launcher: Launcher, name: str) -> None:
        super().__init__()
        self.launcher = launcher
        self.name = name

    def tile_format(self, gemm: Gemm) -> OperandFormat:
        """How a kernel that sees only tiles of a row stores what `to_operand` makes this GEMM's input of."""
        return OperandFormat(gemm.dtype) if gemm.input_format.row_scaled else gemm.input_format

    def to_operand(self, values: Tensor, gemm: Gemm) -> Operand:
        """Scaling by rows takes a launch of its own here, since only the norm kernel sees whole rows."""
        if not gemm.input_format.row_scaled:
            return Operand(values)
        _, operand = norm(self.launcher, gemm.name, values, None, gemm.input_format)
        return operand


class FusedNorm(FusedLayer):
    def __init__(self, launcher: Launcher, name: str, layer: Norm) -> None:
        super().__init__(launcher, name)
        self.layer = layer

    def forward(self, residual: Residual, branch: Tensor | None = None, step: Step = 0) -> tuple[Tensor, Tensor]:
        residual, normalized = self._run(residual, branch, step, FLOAT32)
        return residual, normalized.values

    def feed(self, gemm: Gemm, residual: Residual, branch: Tensor | None, step: Step) -> tuple[Tensor, Operand]:
        """The new residual stream, and its normalised values as this GEMM's input."""
        gemm_width = gemm.inputs - gemm.padding
        own_width = residual.shape[1] if self.layer.scale is None else self.layer.scale.shape[-1]
        into = gemm.input_format
        if own_width == gemm_width or not (into.integer or gemm.padding):
            return self._run(residual, branch, step, into, gemm.padding)
        # The GEMM joins several of the norm's rows, and its scales and its padding are those of the joined row.
        residual, normalized = self(residual, branch, step)
        _, operand = norm(self.launcher, gemm.name, normalized.view(-1, gemm_width), None, into, padding=gemm.padding)
        return residual, operand

    def _run(
        self, residual: Residual, branch: Tensor | None, step: Step, into: OperandFormat, padding: int = 0
    ) -> tuple[Tensor, Operand]:
        layer = self.layer
        return norm(
            self.launcher,
            self.name,
            residual,
            branch,
            into,
            kind=layer.kind,
            scale=None if layer.scale is None else at_step(layer.scale, step),
            shift=None if layer.shift is None else at_step(layer.shift, step),
            epsilon=layer.epsilon,
            padding=padding,
        )


class FusedProjection(FusedLayer):
    def __init__(self, launcher: Launcher, name: str, layer: Projection, head_size: int = 0) -> None:
        super().__init__(launcher, name)
        head = head_size if layer.rotary is None else layer.rotary.head_size
        self.norm = FusedNorm(launcher, name, layer.norm)
        self.gemm = Gemm(launcher, name, layer.linear, rotary=layer.rotary, head=head, pad=True)

    def forward(
        self, residual: Residual, branch: Tensor | None = None, step: Step = 0, rotation: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        residual, x = self.norm.feed(self.gemm, residual, branch, step)
        return residual, self.gemm(x, OperandFormat(self.gemm.dtype), step, rotation)


class FusedAttention(FusedLayer):
    def __init__(self, launcher: Launcher, name: str, layer: Attention) -> None:
        super().__init__(launcher, name)
        self.head_size = layer.head_size
        self.causal = layer.causal
        self.out = Gemm(launcher, f"{name}.out", layer.out)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None = None, groups: int = 1) -> Tensor:
        into = self.tile_format(self.out)
        attended = attention(self.launcher, self.name, q, k, v, self.head_size, length, groups, self.causal, into)
        return self.out.partial_sums(self.to_operand(attended, self.out))

    def cross(self, queries: Gemm, x: Operand, memory: Tensor, length: Tensor | None, step: Step) -> Tensor:
        """The same for keys and values in `memory`, within the GEMM that makes the queries from `x`."""
        k, v = memory.chunk(2, dim=1)
        source = "image" if length is None else "text"  # Only keys that include the instruction's are padded.
        block = self.launcher.settle(
            f"{self.name} {source}",
            lambda: key_block(len(k), self.head_size, ragged=length is not None, crowded=False, gpu=self.launcher.gpu),
        )
        keys = KeyValues.of(k, v, self.head_size, length, block, groups=1, causal=False)
        attended = queries.attend(x, keys, self.tile_format(self.out), step, source)
        return self.out.partial_sums(self.to_operand(attended, self.out))


class FusedFeedForward(FusedLayer):
    def __init__(self, launcher: Launcher, name: str, layer: FeedForward) -> None:
        super().__init__(launcher, name)
        self.norm = FusedNorm(launcher, name, layer.norm)
        self.up = Gemm(launcher, f"{name}.up", layer.up, activation=layer.activation, pad=True)
        self.down = Gemm(launcher, f"{name}.down", layer.down)
        self.is_branch = layer.is_branch

    def forward(self, residual: Residual, branch: Tensor | None = None, step: Step = 0) -> tuple[Tensor, Tensor]:
        residual, x = self.norm.feed(self.up, residual, branch, step)
        hidden = self.to_operand(self.up(x, self.tile_format(self.down), step), self.down)
        return residual, self.down.partial_sums(hidden) if self.is_branch else self.down(hidden, FLOAT32)


class FusedBlock(FusedLayer):
    def __init__(self, launcher: Launcher, name: str, block: Block) -> None:
        super().__init__(launcher, name)
        self.qkv = FusedProjection(launcher, f"{name}.qkv", block.qkv, block.attend.head_size)
        self.attend = FusedAttention(launcher, f"{name}.attend", block.attend)
        self.mlp = FusedFeedForward(launcher, f"{name}.mlp", block.mlp)
        self.query_width = block.query_width

    def forward(
        self,
        residual: Residual,
        branch: Tensor | None,
        *,
        step: Step = 0,
        memory: Tensor | None = None,
        length: Tensor | None = None,
        **options: Tensor | int | None,
    ) -> tuple[Tensor, Tensor]:
        if memory is None:
            return Block.forward(self, residual, branch, step=step, length=length, **options)  # type: ignore[arg-type]
        residual, x = self.qkv.norm.feed(self.qkv.gemm, residual, branch, step)
        return self.mlp(residual, self.attend.cross(self.qkv.gemm, x, memory, length, step))


class FusedGather(FusedLayer):
    """It launches nothing: the norm that follows gathers the rows as it reads them."""

    def __init__(self, launcher: Launcher, name: str, _: Gather) -> None:
        super().__init__(launcher, name)

    def forward(
        self, first: Tensor, second: Tensor | None = None, index: Tensor | None = None, base: Tensor | None = None
    ) -> GatheredRows:
        return GatheredRows(first, second, index, base)


class FusedCollect(FusedLayer):
    """It launches nothing, since a list can be taken apart as well."""

    def __init__(self, launcher: Launcher, name: str, _: Collect) -> None:
        super().__init__(launcher, name)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors


class FusedEulerStep(FusedLayer):
    def __init__(self, launcher: Launcher, name: str, layer: EulerStep) -> None:
        super().__init__(launcher, name)
        self.size = layer.size

    def forward(self, actions: Tensor, gain: Tensor, velocity: Tensor) -> Tensor:
        rows = GatheredRows(velocity, base=actions, weight=gain, factor=self.size)
        denoised, _ = norm(self.launcher, self.name, rows, None, FLOAT32)
        return denoised


FUSED: dict[type, type[nn.Module]] = {
    Norm: FusedNorm,
    Projection: FusedProjection,
    Attention: FusedAttention,
    FeedForward: FusedFeedForward,
    Block: FusedBlock,
    Gather: FusedGather,
    Collect: FusedCollect,
    EulerStep: FusedEulerStep,
}


def fuse(network: nn.Module, launcher: Launcher) -> None:
    """Replace every layer of the network, in place."""
    _replace_children(network, launcher, "")
    gemms = [module for module in network.modules() if isinstance(module, Gemm)]
    for gemm, following in pairwise(gemms):  # The model lists its layers in the order that they run in.
        gemm.following.append(following)


def _replace_children(module: nn.Module, launcher: Launcher, path: str) -> None:
    """Each is let go of as soon as it is replaced, so that weights which are repacked are not all held twice."""
    for name in [name for name, _ in module.named_children()]:
        child = module.get_submodule(name)
        shared_name = re.sub(r"\.\d+$", "", f"{path}.{name}".lstrip("."))
        if type(child) in FUSED:
            setattr(module, name, FUSED[type(child)](launcher, shared_name, child))
        else:
            _replace_children(child, launcher, shared_name)
