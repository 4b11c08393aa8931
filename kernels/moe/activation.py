"""The gated activation between an expert's two GEMMs."""

import math
from dataclasses import dataclass

import torch

from dsv41_moe.kernels.refusal import Refusal


@dataclass(frozen=True)
class Activation:
    """`g * sigmoid(alpha * g) * (u + up_offset)`, with g capped at `limit` and u at ±`limit`.

    The default is plain SwiGLU. DeepSeek's is `Activation(10.0)`, and gpt-oss's is
    `Activation(7.0, 1.702, 1.0)`.
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if not (self.bound > 0 and math.isfinite(self.alpha) and math.isfinite(self.up_offset)):
            raise Refusal(
                f"the activation is {self}",
                "a positive limit, and a finite alpha and offset",
                "pass limit=None for no limit",
            )

    @property
    def bound(self) -> float:
        """The limit as a number: infinity if there is none."""
        return math.inf if self.limit is None else float(self.limit)

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=self.bound)
        up = up.clamp(-self.bound, self.bound)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)
