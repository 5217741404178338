"""The leaves that all of the network's arithmetic is made of.

A back end swaps these, never the model: quantisation replaces `Linear`, and the cuda back end
replaces `Norm`, `Project`, `Attend` and `FeedForward` by kernels.

Activations are [rows, width]. The residual `stream` is float32. A leaf that contributes to it returns
an `update`, which the next leaf adds while it normalises. An update's layout is the back end's own
affair, so the model only ever hands it on; any ordinary tensor may also serve as one.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "swiglu"]
Step = int | Tensor
"""A denoising step: a number, or an integer tensor [1] where one graph serves every step."""


def at_step(table: Tensor, step: Step) -> Tensor:
    """A constant is [width], or [steps, width] where it depends on the denoising step."""
    return table[step] if table.ndim == 2 else table


class Linear(nn.Module):
    """`weight` is [out, in], in any floating type; the product is computed in `dtype`."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.out_features, self.in_features = weight.shape
        self.dtype = dtype

    def forward(self, x: Tensor, step: Step = 0) -> Tensor:
        bias = None if self.bias is None else at_step(self.bias, step).to(self.dtype)
        return functional.linear(x.to(self.dtype), self.weight.to(self.dtype), bias)


class Norm(nn.Module):
    """Adds the update to the stream, and normalises each `width` values of the sum in float32."""

    scale: Tensor | None
    shift: Tensor | None

    def __init__(
        self,
        kind: Literal["layer", "rms", "none"] = "none",
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        epsilon: float = 0.0,
    ) -> None:
        super().__init__()
        self.kind, self.epsilon = kind, epsilon
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, stream: Tensor, update: Tensor | None = None, step: Step = 0) -> tuple[Tensor, Tensor]:
        """The new stream, and its normalised values."""
        stream = stream.float() if update is None else stream + update.float()
        x = stream if self.scale is None else stream.reshape(-1, self.scale.shape[-1])
        if self.kind == "layer":
            x = functional.layer_norm(x, x.shape[-1:], eps=self.epsilon)
        elif self.kind == "rms":
            x = _rms(x, self.epsilon)
        if self.scale is not None:
            x = x * at_step(self.scale, step)
        if self.shift is not None:
            x = x + at_step(self.shift, step)
        return stream, x


class Rotary(nn.Module):
    """Rotary positions for the first `heads` heads of a projection: its queries and its keys.

    With `gain` [heads, head size], each of those heads is RMS-normalised and scaled first.
    """

    gain: Tensor | None

    def __init__(self, heads: int, head_size: int, gain: Tensor | None = None, epsilon: float = 0.0) -> None:
        super().__init__()
        self.heads, self.head_size, self.epsilon = heads, head_size, epsilon
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        """`rotation` is [rows, head size / 2, 2]: each cosine and its sine."""
        width = self.heads * self.head_size
        heads = x[:, :width].float().unflatten(1, (self.heads, self.head_size))
        if self.gain is not None:
            heads = _rms(heads, self.epsilon) * self.gain
        (a, b), cos, sin = heads.chunk(2, dim=-1), rotation[:, None, :, 0], rotation[:, None, :, 1]
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        return torch.cat([turned.flatten(1).to(x.dtype), x[:, width:]], dim=1)


class Project(nn.Module):
    """Norm, product and rotary positions.

    A back end may reorder the channels within rotated heads, since queries and keys only meet each other.
    """

    def __init__(self, norm: Norm, linear: Linear, rotary: Rotary | None = None) -> None:
        super().__init__()
        self.norm, self.linear, self.rotary = norm, linear, rotary

    def forward(
        self, stream: Tensor, update: Tensor | None = None, step: Step = 0, rotation: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The new stream, and the projection."""
        stream, x = self.norm(stream, update, step)
        y = self.linear(x)
        return stream, y if self.rotary is None else self.rotary(y, rotation)


class Attend(nn.Module):
    """Attention and its output product. Keys and values may have fewer heads than the queries."""

    def __init__(self, head_size: int, out: Linear, causal: bool = False) -> None:
        super().__init__()
        self.head_size, self.out, self.causal = head_size, out, causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None = None, groups: int = 1) -> Tensor:
        """An update. Only the first `length` [1] keys count; each of `groups` runs of rows sees only itself."""
        q, k, v = (
            x.to(self.out.dtype).reshape(groups, len(x) // groups, -1, self.head_size).transpose(1, 2)
            for x in (q, k, v)
        )
        if (shared := q.shape[1] // k.shape[1]) > 1:
            k, v = (x[:, :, None].expand(-1, -1, shared, -1, -1).flatten(1, 2) for x in (k, v))
        mask = None if length is None else (torch.arange(k.shape[2], device=k.device) < length)[None]
        mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).reshape(-1, self.out.in_features))


class FeedForward(nn.Module):
    """Norm, product, activation, product. Rows are joined where `up` is wider than the norm.

    For `swiglu`, the rows of `up` are the gate's followed by the values'.
    """

    def __init__(self, norm: Norm, up: Linear, activation: Activation, down: Linear, residual: bool = True) -> None:
        super().__init__()
        self.norm, self.up, self.activation, self.down, self.residual = norm, up, activation, down, residual

    def forward(self, stream: Tensor, update: Tensor | None = None, step: Step = 0) -> tuple[Tensor, Tensor]:
        """The new stream, and an update or, unless `residual`, an ordinary float32 tensor."""
        stream, x = self.norm(stream, update, step)
        y = self.down(activate(self.up(x.reshape(-1, self.up.in_features), step), self.activation))
        return stream, y if self.residual else y.float()


def activate(x: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "relu":
            return functional.relu(x)
        case "silu":
            return functional.silu(x)
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "swiglu":
            gate, value = x.chunk(2, dim=-1)
            return functional.silu(gate) * value


def _rms(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)
