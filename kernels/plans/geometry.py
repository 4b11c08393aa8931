"""The shape of an expert layer on one device, and the shapes that the kernels take."""

from dataclasses import dataclass
from typing import Literal

from dsv41_moe.kernels.refusal import Refusal

Precision = Literal["fp8", "bf16"]

GROUP = 32
"""Weights that share one scale."""
PANEL = 64
"""Weight rows that one warpgroup multiplies at once."""

MAX_EXPERTS = 4096
MAX_TOP_K = 32
MAX_WIDTH = 32768


@dataclass(frozen=True)
class Geometry:
    """Everything about a layer that its plans and its scratch depend on."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int
    precision: Precision

    def __post_init__(self) -> None:
        for name, size, step, limit in (
            ("expert count", self.experts, 1, MAX_EXPERTS),
            ("top-k", self.top_k, 1, MAX_TOP_K),
            ("hidden size", self.hidden, GROUP, MAX_WIDTH),
            ("intermediate size", self.intermediate, GROUP, MAX_WIDTH),
        ):
            if not isinstance(size, int) or not 0 < size <= limit or size % step:
                kind = "a whole number" if step == 1 else f"a multiple of {step}"
                raise Refusal(
                    f"the {name} is {size!r}",
                    f"{kind} from {step} to {limit}",
                    "check the model's shape and how it is split between devices",
                )
