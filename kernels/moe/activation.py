"""The gated activation between an expert's two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Self

import torch

from dsv41_moe.kernels.refusal import Refusal


def _soft_cap(values: torch.Tensor, beta: float | None) -> torch.Tensor:
    return values if beta is None else beta * torch.tanh(values / beta)


@dataclass(frozen=True)
class Activation:
    """`g * sigmoid(alpha * g) * (u + up_offset)`, with g capped at `limit` and u at ±`limit`.

    The default is plain SwiGLU. DeepSeek's is `Activation(10.0)`, gpt-oss's is
    `Activation(7.0, 1.702, 1.0)`, and Kimi K3's is `Activation.situ(4.0, 25.0)`.
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    _: KW_ONLY
    beta: float | None = None
    """Outside the sigmoid, g becomes `beta * tanh(g / beta)`."""
    linear_beta: float | None = None
    """The same for u."""

    def __post_init__(self) -> None:
        finite = math.isfinite(self.alpha) and math.isfinite(self.up_offset)
        if not (
            self.bound > 0 and finite and all(0 < beta < math.inf for beta in self.betas.values())
        ):
            raise Refusal(
                f"the activation is {self}",
                "a positive limit, positive and finite betas, and a finite alpha and offset",
                "pass None for no limit or beta",
            )

    @classmethod
    def situ(cls, beta: float, linear_beta: float | None = None) -> Self:
        return cls(beta=beta, linear_beta=linear_beta)

    @property
    def bound(self) -> float:
        """The limit as a number: infinity if there is none."""
        return math.inf if self.limit is None else float(self.limit)

    @property
    def betas(self) -> dict[str, float]:
        """Those that it has, by name."""
        both = {"beta": self.beta, "linear_beta": self.linear_beta}
        return {name: float(beta) for name, beta in both.items() if beta is not None}

    def __call__(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=self.bound)
        up = _soft_cap(up.clamp(-self.bound, self.bound), self.linear_beta)
        return _soft_cap(gate, self.beta) * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)
