"""Trainable tensors under NVIDIA's names, and their optimiser. A step launches few kernels, and can be captured."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

_TABLES = ("embed_tokens.weight", "pos_embed.weight", "position_embedding.weight")
_QUIET = ("attn.proj", "mlp.linear_fc2", "o_proj", "down_proj", "to_out", "ff.net.2", "norm1.linear", "proj_out_1")
_MUON_RATE, _ADAM_RATE, _DECAY = 4e-3, 2e-3, 0.02


class Parameters:
    """Matrices of one shape are one stack, which Muon updates. All else is one vector, which Adam updates."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], device: torch.device) -> None:
        self._shapes = shapes
        self._groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            matrix = shape[1:] if name.endswith(".W") else (shape[0], math.prod(shape[1:]))
            self._groups[matrix if min(matrix) >= 32 and not name.endswith(_TABLES) else ()].append(name)
        self._values = {
            matrix: torch.cat([_initial(name, shapes[name]).flatten() for name in names]).to(device).requires_grad_()
            for matrix, names in self._groups.items()
        }
        self._momenta = {matrix: torch.zeros_like(value) for matrix, value in self._values.items()}
        self._power = torch.zeros_like(self._values[()])

    def named(self) -> dict[str, Tensor]:
        return {
            name: part.view(self._shapes[name])
            for matrix, names in self._groups.items()
            for name, part in zip(
                names, self._values[matrix].split([math.prod(self._shapes[name]) for name in names]), strict=True
            )
        }

    def descend(self, loss: Tensor, pace: Tensor) -> None:
        """`pace` scales the learning rates."""
        gradients = torch.autograd.grad(loss, list(self._values.values()))
        with torch.no_grad():
            norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
            for (matrix, value), gradient in zip(self._values.items(), gradients, strict=True):
                gradient = (gradient / norm).nan_to_num(0, 0, 0)
                momentum = self._momenta[matrix].lerp_(gradient, 0.08)
                if matrix:
                    update = _orthogonal(gradient.lerp(momentum, 0.92).view(-1, *matrix)).flatten()
                    value -= pace * _MUON_RATE * (0.2 * math.sqrt(max(matrix)) * update + _DECAY * value)
                else:
                    value -= pace * _ADAM_RATE * momentum / (self._power.lerp_(gradient**2, 0.02).sqrt() + 1e-9)


def _initial(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith((".bias", ".b")):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    if name.endswith(_TABLES):
        return 0.3 * torch.randn(shape)
    fan_in = shape[1] if name.endswith(".W") else math.prod(shape[1:])
    return torch.randn(shape) * (0.3 if any(part in name for part in _QUIET) else 1) / math.sqrt(fan_in)


def _orthogonal(x: Tensor) -> Tensor:
    """Newton-Schulz steps that bring every singular value of [n, rows, columns] near 1."""
    if x.shape[1] > x.shape[2]:
        return _orthogonal(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
