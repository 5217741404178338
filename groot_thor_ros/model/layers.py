"""The layers that all of the network's arithmetic is made of.

A back end replaces these, never the model: quantisation replaces `Linear`, and the cuda back end
replaces the others by kernels.

Activations are [rows, width], with one row for each token and no batch axis. The `residual` stream is
float32. A layer does not add its own output to that stream. It returns it as a `branch`, and the next
layer adds it while it normalises, so that a kernel can do both in one pass. A back end may lay a branch
out as it likes (as the partial sums of a split-K GEMM, say), so the model only ever hands it on.
Any ordinary tensor may also serve as a branch.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "swiglu"]
Step = int | Tensor
"""A denoising step: a number, or an integer tensor [1] where one graph serves every step."""


def at_step(table: Tensor, step: Step) -> Tensor:
    """The [width] values of a constant that is either [width] or, if it depends on the step, [steps, width]."""
    return table[step] if table.ndim == 2 else table


class Linear(nn.Module):
    """One GEMM, y = x weight^T + bias, computed in `dtype`.

    `weight` is [out, in], in any floating type. `bias` is [out], or [steps, out].
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.out_features, self.in_features = weight.shape
        self.dtype = dtype

    def forward(self, x: Tensor, step: Step = 0) -> Tensor:
        """[rows, in] to [rows, out]."""
        bias = None if self.bias is None else at_step(self.bias, step).to(self.dtype)
        return functional.linear(x.to(self.dtype), self.weight.to(self.dtype), bias)


class Norm(nn.Module):
    """Adds a branch to the residual stream, then gives normalise(sum) * scale + shift, all in float32.

    `scale` and `shift` are [width] or [steps, width]. Where `scale` is wider than the stream, consecutive
    rows are joined before they are normalised. `Norm()` only adds.
    """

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
        self.kind = kind
        self.epsilon = epsilon
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, residual: Tensor, branch: Tensor | None = None, step: Step = 0) -> tuple[Tensor, Tensor]:
        """The new residual stream, and its normalised values."""
        residual = residual.float() if branch is None else residual + branch.float()
        x = residual if self.scale is None else residual.reshape(-1, self.scale.shape[-1])
        if self.kind == "layer":
            x = functional.layer_norm(x, x.shape[-1:], eps=self.epsilon)
        elif self.kind == "rms":
            x = _rms_norm(x, self.epsilon)
        if self.scale is not None:
            x = x * at_step(self.scale, step)
        if self.shift is not None:
            x = x + at_step(self.shift, step)
        return residual, x


class Rotary(nn.Module):
    """Rotary position embedding (RoPE) for the first `heads` heads of a projection: its queries and its keys.

    With `gain` [heads, head size], each of those heads is RMS-normalised and scaled first (QK-norm).
    Channel j pairs with channel j + head size / 2: (a, b) becomes (a cos - b sin, b cos + a sin).
    """

    gain: Tensor | None

    def __init__(self, heads: int, head_size: int, gain: Tensor | None = None, epsilon: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.head_size = head_size
        self.epsilon = epsilon
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        """`x` is [rows, width]. `rotation` is [rows, head size / 2, 2]: each cosine and its sine."""
        rotated_width = self.heads * self.head_size
        heads = x[:, :rotated_width].float().unflatten(1, (self.heads, self.head_size))
        if self.gain is not None:
            heads = _rms_norm(heads, self.epsilon) * self.gain
        a, b = heads.chunk(2, dim=-1)
        cos = rotation[:, None, :, 0]
        sin = rotation[:, None, :, 1]
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        return torch.cat([rotated.flatten(1).to(x.dtype), x[:, rotated_width:]], dim=1)


class Projection(nn.Module):
    """A norm, a GEMM and, optionally, rotary positions.

    A back end may reorder the channels within rotated heads, since queries and keys only meet each other.
    """

    def __init__(self, norm: Norm, linear: Linear, rotary: Rotary | None = None) -> None:
        super().__init__()
        self.norm = norm
        self.linear = linear
        self.rotary = rotary

    def forward(
        self, residual: Tensor, branch: Tensor | None = None, step: Step = 0, rotation: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The new residual stream, and the projection [rows, out]."""
        residual, x = self.norm(residual, branch, step)
        projected = self.linear(x)
        if self.rotary is not None:
            projected = self.rotary(projected, rotation)
        return residual, projected


class Attention(nn.Module):
    """softmax(q k^T / sqrt(head size)) v for each head, then the output GEMM.

    Keys and values may have fewer heads than the queries (grouped-query attention).
    """

    def __init__(self, head_size: int, out: Linear, causal: bool = False) -> None:
        super().__init__()
        self.head_size = head_size
        self.out = out
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, length: Tensor | None = None, groups: int = 1) -> Tensor:
        """A branch, from `q` [rows, heads * head size] and `k`, `v` [keys, key heads * head size].

        Only the first `length` (int32 [1]) keys count. The rows fall into `groups` equal runs, such as the
        frames of an observation, and each run sees only itself.
        """
        q, k, v = (self._split_heads(x, groups) for x in (q, k, v))
        queries_per_key = q.shape[1] // k.shape[1]
        if queries_per_key > 1:
            k, v = (x[:, :, None].expand(-1, -1, queries_per_key, -1, -1).flatten(1, 2) for x in (k, v))
        mask = None if length is None else (torch.arange(k.shape[2], device=k.device) < length)[None]
        attended = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=self.causal)
        return self.out(attended.transpose(1, 2).reshape(-1, self.out.in_features))

    def _split_heads(self, x: Tensor, groups: int) -> Tensor:
        """[rows, heads * head size] to [groups, heads, rows / groups, head size]."""
        return x.to(self.out.dtype).reshape(groups, len(x) // groups, -1, self.head_size).transpose(1, 2)


class FeedForward(nn.Module):
    """down(activation(up(norm(x)))). Consecutive rows are joined where `up` is wider than the norm.

    For `swiglu`, the rows of `up` are the gate's followed by the values'.
    """

    def __init__(self, norm: Norm, up: Linear, activation: Activation, down: Linear, is_branch: bool = True) -> None:
        super().__init__()
        self.norm = norm
        self.up = up
        self.activation = activation
        self.down = down
        self.is_branch = is_branch

    def forward(self, residual: Tensor, branch: Tensor | None = None, step: Step = 0) -> tuple[Tensor, Tensor]:
        """The new residual stream, and the output: a branch if `is_branch`, else an ordinary float32 tensor."""
        residual, x = self.norm(residual, branch, step)
        hidden = self.up(x.reshape(-1, self.up.in_features), step)
        output = self.down(activate(hidden, self.activation))
        return residual, output if self.is_branch else output.float()


class Gather(nn.Module):
    """Puts a residual stream together from the rows of others. The model only ever hands the result to a norm."""

    def forward(
        self, first: Tensor, second: Tensor | None = None, index: Tensor | None = None, base: Tensor | None = None
    ) -> Tensor:
        """base + concat(first, second)[index], all float32 [rows, width]. With `base`, rows past the end are zeros."""
        rows = first if second is None else torch.cat([first, second])
        if base is not None:
            rows = functional.pad(rows, (0, 0, 0, len(base) - len(rows)))
        if index is not None:
            rows = rows.index_select(0, index)
        return rows if base is None else base + rows


class Collect(nn.Module):
    """Puts tensors of one shape along a new first axis. The model only ever takes the result apart again."""

    def forward(self, tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors)


class EulerStep(nn.Module):
    def __init__(self, size: float) -> None:
        super().__init__()
        self.size = size

    def forward(self, actions: Tensor, gain: Tensor, velocity: Tensor) -> Tensor:
        """actions + size * gain * velocity, float32 [rows, width]. `gain` is [rows, 1]."""
        return torch.addcmul(actions, gain, velocity, value=self.size)


def activate(x: Tensor, activation: Activation) -> Tensor:
    """`swiglu` halves the width; the others keep the shape."""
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


def rotation_table(angles: Tensor) -> Tensor:
    """What `Rotary` takes, float32 [rows, head size / 2, 2], from angles [rows, head size / 2] in radians."""
    return torch.stack([angles.cos(), angles.sin()], -1).float()


def _rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)
