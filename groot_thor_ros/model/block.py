"""The transformer block that the vision tower, language model, refiner and DiT all use."""

from torch import Tensor, nn

from groot_thor_ros.model.layers import Attend, FeedForward, Project, Step


class Block(nn.Module):
    def __init__(self, qkv: Project, attend: Attend, mlp: FeedForward) -> None:
        super().__init__()
        self.qkv, self.attend, self.mlp = qkv, attend, mlp
        self.query_width = attend.out.in_features

    def forward(
        self,
        stream: Tensor,
        update: Tensor | None,
        *,
        step: Step = 0,
        rotation: Tensor | None = None,
        memory: Tensor | None = None,
        length: Tensor | None = None,
        groups: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """The new stream and update. With `memory`, keys then values, `qkv` makes only the queries."""
        stream, q = self.qkv(stream, update, step, rotation)
        if memory is None:
            q, memory = q[:, : self.query_width], q[:, self.query_width :]
        k, v = memory.chunk(2, dim=1)
        return self.mlp(stream, self.attend(q, k, v, length, groups))
