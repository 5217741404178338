"""A `Linear` in any format, computed by the GEMM kernel."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from groot_thor_ros.backends.triton import tiles
from groot_thor_ros.backends.triton.kernels import int4
from groot_thor_ros.backends.triton.kernels.attention import KeyValues
from groot_thor_ros.backends.triton.kernels.epilogue import Pairing, Rope
from groot_thor_ros.backends.triton.kernels.gemm import GemmWeights, Lookahead, gemm_kernel
from groot_thor_ros.backends.triton.kernels.store import Destination
from groot_thor_ros.backends.triton.launcher import Launcher
from groot_thor_ros.backends.triton.operands import Operand, OperandFormat
from groot_thor_ros.backends.triton.tiles import GemmShape, Tile, TmaOperands
from groot_thor_ros.model.layers import Activation, Linear, Rotary, Step, at_step
from groot_thor_ros.quant.linear import QuantizedLinear

ALIGNMENT = 16
"""Rows of a multiple of so many values can be fetched 16 bytes at a time in any type."""


class Gemm(nn.Module):
    """Holds a layer's constants as the kernel reads them, and launches it.

    `name` is the same for the layer in every block of a stack, and so they share their configuration.
    `head` is the head size, if a tile may have to be one head. With `pad`, the kernel before this one
    adds `padding` zeros to each row of the input, which aligns the rows.
    """

    weight: Tensor
    groups: Tensor | None
    scale: Tensor | None
    bias: Tensor
    head_gain: Tensor | None
    channel_scale: Tensor | None

    def __init__(
        self,
        launcher: Launcher,
        name: str,
        linear: Linear,
        *,
        activation: Activation | None = None,
        rotary: Rotary | None = None,
        head: int = 0,
        pad: bool = False,
    ) -> None:
        super().__init__()
        self.launcher = launcher
        self.activation = activation
        self.rotary = rotary
        self.dtype = linear.dtype
        self.outputs = linear.out_features
        self.padding = -linear.in_features % ALIGNMENT if pad else 0
        self.inputs = linear.in_features + self.padding
        self.name = f"{name} {getattr(linear, 'format', linear.dtype)} {self.outputs}x{self.inputs}"
        self.following: list[Gemm] = []
        """The GEMM that runs next, if that is known. In a list it does not count as a submodule."""

        pairing = None
        if rotary is not None:
            pairing = Pairing(rotary.heads, rotary.head_size)
        elif activation == "swiglu":
            pairing = Pairing(1, self.outputs)
        self._pair_distance = 1 if pairing is None else pairing.distance
        order = slice(None) if pairing is None else pairing.order(self.outputs, linear.weight.device)

        self._input_format = _input_format(linear)
        weight, groups = _kernel_weights(linear, order, self.padding, tiles.takes_slabs(head, launcher.gpu))
        buffers = {"weight": weight, "groups": groups, "channel_scale": self._input_format.channel_scale}
        for key, values in _output_constants(linear, rotary).items():
            buffers[key] = None if values is None else values[..., order]
        for key, tensor in buffers.items():
            self.register_buffer(key, None if tensor is None else tensor.contiguous())
        self._input_format = self._input_format._replace(channel_scale=None)  # Only the buffer may hold it.

    @property
    def input_format(self) -> OperandFormat:
        """How the kernel before this one must store the input."""
        return self._input_format._replace(channel_scale=self.channel_scale)

    def forward(self, x: Operand, into: OperandFormat, step: Step = 0, rotation: Tensor | None = None) -> Tensor:
        """[rows, outputs], or half as wide after swiglu. `rotation` is for a layer with rotary positions."""
        rotary = self.rotary
        if rotary is None or rotation is None:
            return self._launch(self._shape(x, "plain"), x, into, step)[0]
        width = rotary.heads * rotary.head_size
        rope = Rope(rotation, self.head_gain, width, rotary.epsilon, tl.constexpr(rotary.head_size))
        shape = self._shape(x, "rope", 0 if self.head_gain is None else rotary.head_size)
        return self._launch(shape, x, into, step, rope)[0]

    def partial_sums(self, x: Operand) -> Tensor:
        """A branch [splits of K, rows, outputs], for the norm kernel to add up."""
        return self._launch(self._shape(x, "partial sums"), x, OperandFormat(self.dtype))

    def attend(self, x: Operand, keys: KeyValues, into: OperandFormat, step: Step, source: str) -> Tensor:
        """The attention [rows, outputs] of the queries that this layer makes. `source` names the keys."""
        return self._launch(self._shape(x, "attention", keys.HEAD.value), x, into, step, keys, source)[0]

    @property
    def _in_slabs(self) -> bool:
        """Whether the weights have 4 bits and are packed in slabs, which go straight into registers."""
        return self.weight.dtype == torch.int32

    def _shape(self, x: Operand, epilogue: Any, head: int = 0) -> GemmShape:
        weight_bytes = 0.5 if self._in_slabs or self.groups is not None else self.weight.element_size()
        rows = x.values.numel() // self.inputs
        return GemmShape(rows, self.outputs, self.inputs, x.values.element_size(), weight_bytes, head, epilogue)

    def _launch(
        self,
        shape: GemmShape,
        x: Operand,
        into: OperandFormat,
        step: Step = 0,
        extra: Rope | KeyValues | None = None,
        variant: str = "",
    ) -> Tensor:
        launcher = self.launcher
        name = f"{self.name} {variant}".strip()
        sizes = (shape.rows, extra.rows) if isinstance(extra, KeyValues) else (shape.rows,)
        first = launcher.settle(name, lambda: tiles.best_guess(shape, launcher.gpu))
        config = launcher.config(name, sizes, lambda: tiles.search_space(shape, launcher.gpu, first))
        tile: Tile = config["tile"]
        pipeline = tile.pipeline(config["memory"], shape, launcher.gpu)
        split_length = tile.split_length(shape)
        values = x.values.view(-1, self.inputs)
        out_width = self.outputs // 2 if self.activation == "swiglu" else self.outputs
        out = values.new_empty((tile.split_k, shape.rows, out_width), dtype=into.dtype)
        launcher.launch(
            gemm_kernel,
            (triton.cdiv(shape.rows, tile.rows), triton.cdiv(self.outputs, tile.width), tile.split_k),
            *self._descriptors(values, tile, pipeline.block_k, config["tma"]),
            values,
            x.row_scale,
            GemmWeights(self.weight, self.weight.stride(0), self.groups, self.scale, at_step(self.bias, step)),
            Destination.of(out, into),
            extra,
            self._lookahead(config["lookahead"], tile.programs(shape)),
            shape.rows,
            self.outputs,
            self.inputs,
            split_length,
            int(split_length * config["prefetch"]),
            config["early_launch"],
            EPILOGUE=None if extra is None else shape.epilogue,
            ACTIVATION=self.activation,
            PAIR_DISTANCE=self._pair_distance,
            TILE_N=tile.width,
            BLOCK_N=tile.block_n,
            BLOCK_M=tile.block_m,
            TAIL_M=tile.rows - tile.block_m,
            BLOCK_K=pipeline.block_k,
            EVEN_K=self.inputs % pipeline.block_k == 0,
            K_ALIGNMENT=math.gcd(self.inputs, ALIGNMENT),
            SWAP=tile.swap,
            SPARE_REGISTERS=isinstance(extra, Rope) and tile.spares_registers(shape, pipeline),
            WAIT_IN_LOOP=config["wait_in_loop"],
            num_warps=tile.warps,
            num_stages=pipeline.stages,
            maxnreg=pipeline.max_registers,
        )
        return out

    def _descriptors(self, x: Tensor, tile: Tile, block_k: int, tma: TmaOperands) -> list[TensorDescriptor | None]:
        """The kernel's `x_desc`, `tail_desc` and `w_desc`, with None for what TMA does not load."""
        if self.groups is not None:
            block_k //= 2  # The bytes of a chunk, and the inputs of either of its groups.
        x_desc = tail_desc = w_desc = None
        if tma == "both":
            x_desc = TensorDescriptor.from_tensor(x, [tile.block_m, block_k])
            if tail_m := tile.rows - tile.block_m:
                tail_desc = TensorDescriptor.from_tensor(x, [tail_m, block_k])
        if tma != "neither" and not self._in_slabs:
            # With a band for each tile, the padding from `width` to `block_n` costs no traffic.
            band = self.outputs if self.outputs % tile.width else tile.width
            bands = self.weight.view(-1, band, self.weight.shape[1])
            w_desc = TensorDescriptor.from_tensor(bands, [1, tile.block_n, block_k])
        return [x_desc, tail_desc, w_desc]

    def _lookahead(self, shares: tuple[float, float], programs: int) -> Lookahead | None:
        if not any(shares) or not self.following:
            return None
        weight = self.following[0].weight.view(torch.uint8)
        # In multiples of 16, since Triton would compile the kernel anew for sizes that are not.
        return Lookahead(weight, *(int(weight.numel() * share / programs) // 16 * 16 for share in shares))


def _kernel_weights(
    linear: Linear, order: Tensor | slice, padding: int, in_slabs: bool
) -> tuple[Tensor, Tensor | None]:
    """The `ptr` and `groups_ptr` of `GemmWeights`, with the outputs in this order and `padding` more inputs."""
    weight = linear.weight if isinstance(linear, QuantizedLinear) else linear.weight.to(linear.dtype)
    weight_bytes = weight.contiguous().view(torch.uint8)[order]  # Torch cannot index or pad FP8.
    if isinstance(linear, QuantizedLinear) and linear.group_step is not None and linear.group_offset is not None:
        rows = int4.pack_rows(weight_bytes)
        groups = int4.pack_groups(linear.group_step[order], linear.group_offset[order])
        return (int4.pack_slabs(rows, groups), None) if in_slabs else (rows, groups)
    if padding:
        weight_bytes = functional.pad(weight_bytes, (0, padding * weight.element_size()))
    return weight_bytes.view(weight.dtype), None


def _output_constants(linear: Linear, rotary: Rotary | None) -> dict[str, Tensor | None]:
    """float32 [outputs] each: what multiplies the sums, what is added to them, and the gain of a QK-norm."""
    outputs = linear.out_features
    device = linear.weight.device
    scale = None
    if isinstance(linear, QuantizedLinear):
        input_scale = 1.0 if linear.input_scale is None else linear.input_scale.to(device)
        scale = (linear.weight_scale * input_scale).flatten().expand(outputs)
    bias = torch.zeros(outputs, device=device) if linear.bias is None else linear.bias.float()
    head_gain = None
    if rotary is not None and rotary.gain is not None:
        head_gain = functional.pad(rotary.gain.flatten(), (0, outputs - rotary.gain.numel()))
    return {"scale": scale, "bias": bias, "head_gain": head_gain}


def _input_format(linear: Linear) -> OperandFormat:
    if not isinstance(linear, QuantizedLinear):
        return OperandFormat(linear.dtype)
    if linear.input_scale is None:
        return OperandFormat(torch.int8, channel_scale=linear.smoothing, row_scaled=True, hadamard=linear.hadamard)
    if linear.format == "fp8":
        return OperandFormat(torch.float8_e4m3fn, scale=1 / float(linear.input_scale))
    smoothing = linear.weight_scale.new_ones(linear.in_features) if linear.smoothing is None else linear.smoothing
    return OperandFormat(torch.int8, channel_scale=smoothing / linear.input_scale.to(smoothing.device))
