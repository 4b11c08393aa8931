"""Which tile shapes run a call. Plans differ in speed alone: all give the same bits."""

from bisect import bisect_left
from dataclasses import dataclass

from dsv41_moe.kernels.plans.geometry import Geometry, Precision
from dsv41_moe.kernels.refusal import Refusal


@dataclass(frozen=True)
class Tiling:
    """How one GEMM is cut into thread blocks."""

    rows: int
    """Weight rows of a block: a power of two, and at least 16 for each warp."""
    depth: int
    """Columns of one pipeline step: a power of two from 64."""
    stages: int
    """Steps that the ring in shared memory holds."""
    warps: int = 4


@dataclass(frozen=True)
class Plan:
    """The launches of one call."""

    name: str
    tokens: int
    """The most tokens of one expert in a tile: a power of two from 8 to 128."""
    gate_up: Tiling
    down: Tiling
    capacity: int | None = None
    """The most rows that it was prepared for, if it is in a schedule."""

    def admit(self, rows: int) -> None:
        if self.capacity is not None and rows > self.capacity:
            raise Refusal(
                f"plan {self.name} was handed {rows} rows",
                f"at most its capacity of {self.capacity}",
                "pass its schedule, which cuts a batch to fit",
            )


# Each plan serves up to a load: the mean number of tokens for an expert. Tiles are several times
# wider than that, since routing is skewed. Light loads give few blocks, which are short and deep.
_LOADS = (0.05, 0.25, 0.9, 3, 12, 80)
_PLANS: dict[Precision, tuple[Plan, ...]] = {
    "fp8": (
        Plan("t8a", 8, Tiling(64, 512, 3), Tiling(64, 256, 3)),
        Plan("t8b", 8, Tiling(64, 256, 3), Tiling(128, 128, 4)),
        Plan("t8c", 8, Tiling(64, 256, 5), Tiling(128, 128, 3)),
        Plan("t16", 16, Tiling(64, 256, 4), Tiling(256, 64, 4)),
        Plan("t32", 32, Tiling(128, 128, 4), Tiling(256, 64, 4)),
        Plan("t64", 64, Tiling(128, 256, 3), Tiling(128, 128, 3)),
        Plan("t128", 128, Tiling(128, 128, 3), Tiling(128, 128, 3)),
    ),
    "bf16": (
        Plan("t8a", 8, Tiling(64, 256, 4), Tiling(64, 512, 3)),
        Plan("t8b", 8, Tiling(64, 256, 4), Tiling(64, 256, 4)),
        Plan("t8c", 8, Tiling(128, 128, 4), Tiling(128, 128, 4)),
        Plan("t16", 16, Tiling(128, 128, 4), Tiling(128, 128, 4)),
        Plan("t32", 32, Tiling(128, 128, 4), Tiling(128, 128, 4)),
        Plan("t64", 64, Tiling(128, 64, 4), Tiling(128, 128, 3)),
        Plan("t128", 128, Tiling(128, 64, 4), Tiling(128, 64, 4)),
    ),
}
PLAN_NAMES = tuple(plan.name for plan in _PLANS["fp8"])
"""The same in each precision, since one model can have layers in both."""


def all_plans(geometry: Geometry) -> tuple[Plan, ...]:
    """Every plan that `choose_plan` can return for this layer."""
    return _PLANS[geometry.precision]


def named_plan(geometry: Geometry, name: str) -> Plan:
    return all_plans(geometry)[PLAN_NAMES.index(name)]


def choose_plan(geometry: Geometry, rows: int, routed_experts: int | None = None) -> Plan:
    """The built-in choice for `rows` tokens, whose routes go to `routed_experts` on all devices."""
    load = rows * geometry.top_k / (routed_experts or geometry.experts)
    return all_plans(geometry)[bisect_left(_LOADS, load)]
