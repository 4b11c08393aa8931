"""Time a layer's plans against one another, on its own weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import isqrt, nan

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.engine import LayerShape, Routed
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.tuning import timing
from dsv41_moe.kernels.moe import Experts, Refusal, Workspace
from dsv41_moe.kernels.plans import PLANS, choose_plan

_GIVE_UP = 1.3
"""A plan that takes this many times as long as the best is timed no further."""
_MOST_TILES = 4
"""A plan that cuts an average expert's tokens into more is not raced."""
_MARGIN = 1.01
"""By which a plan must beat the built-in choice, so that noise decides nothing."""


class Heat(msgspec.Struct, frozen=True):
    """The plans at one row count."""

    rows: int
    built_in: str
    best: str
    ratio: float
    """The built-in choice's time over the best plan's."""
    us: dict[str, float]

    @property
    def winner(self) -> str:
        return self.best if self.ratio > _MARGIN else self.built_in

    def gain(self) -> float:
        """The built-in choice's time over the winner's."""
        return self.us[self.built_in] / self.us[self.winner]


def row_counts(chunk: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, up to the chunk."""
    steps = {base << shift for base in (1, 3) for shift in range(chunk.bit_length())}
    return sorted({chunk, *(rows for rows in steps if rows < chunk)})


def _routed_experts(experts: Experts, expert_map: torch.Tensor | None) -> int:
    return experts.geometry.experts if expert_map is None else len(expert_map)


def heat(
    experts: Experts, workspace: Workspace, expert_map: torch.Tensor | None, calls: Sequence[Routed]
) -> Heat:
    """Check each plan's bits on these calls, and time it."""
    geometry, rows = experts.geometry, len(calls[0].tokens)
    routed = _routed_experts(experts, expert_map)
    built_in, load = choose_plan(geometry, rows, routed).name, rows * geometry.top_k / routed
    arms = {
        plan.name: [
            partial(experts, *call[:3], expert_map, workspace=workspace, plan=plan)
            for call in calls
        ]
        for plan in PLANS.values()
        if plan.name == built_in or load <= _MOST_TILES * plan.tokens
    }

    def bits(name: str) -> torch.Tensor:
        # Fresh memory could hold the last plan's answer, and so hide rows that this one skips.
        outputs = [call(out=torch.full_like(calls[0].tokens, nan)) for call in arms[name]]
        return torch.cat(outputs).view(torch.int16)

    wanted = bits(built_in)
    for name in arms:
        if not torch.equal(bits(name), wanted):
            raise Refusal(
                f"the plans {name} and {built_in} give different bits at {rows} rows",
                "the same bits under every plan",
                f"report this fault in dsv41-moe, and serve without {SWITCH}_TUNE",
            )
    times = timing.microseconds(arms, _GIVE_UP)
    best = min(times, key=times.__getitem__)
    return Heat(rows, built_in, best, times[built_in] / times[best], times)


def heats(
    experts: Experts, workspace: Workspace, expert_map: torch.Tensor | None, chunk: int
) -> Iterator[Heat]:
    """One for each of `row_counts`, under skewed routing."""
    experts.warm(chunk, workspace, expert_map)
    geometry, routed = experts.geometry, _routed_experts(experts, expert_map)
    shape = LayerShape("plain", routed, geometry.hidden, geometry.intermediate, geometry.top_k)
    for rows in row_counts(chunk):
        calls = workload.make_calls(shape, rows, str(experts.device))
        yield heat(experts, workspace, expert_map, calls)


def winners(raced: Sequence[Heat]) -> list[Override]:
    """A plan for every row count up to the last heat's: the winner at the nearest count raced."""
    counts = [each.rows for each in raced]
    ends = [0, *(isqrt(low * high) for low, high in pairwise(counts)), counts[-1]]
    return [
        Override(last + 1, end, each.winner)
        for each, (last, end) in zip(raced, pairwise(ends), strict=True)
    ]


def race(
    experts: Experts, workspace: Workspace, expert_map: torch.Tensor | None, chunk: int
) -> list[Override]:
    return winners(list(heats(experts, workspace, expert_map, chunk)))
