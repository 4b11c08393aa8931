"""Time a layer's plans against one another, on its own weights."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import isqrt

import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.engine import LayerShape
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.tuning import timing
from dsv41_moe.kernels.moe import Experts, Refusal, Workspace
from dsv41_moe.kernels.plans import all_plans, choose_plan

_NEIGHBOURS = 2
"""Plans on each side of the built-in choice that are raced. Those further off are far slower."""
_MARGIN = 1.02
"""By which a plan must beat the built-in choice, so that noise decides nothing."""


def _row_counts(chunk: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, up to the chunk."""
    steps = {base << shift for base in (1, 3) for shift in range(chunk.bit_length())}
    return sorted({chunk, *(rows for rows in steps if rows < chunk)})


def _winner(
    experts: Experts, workspace: Workspace, expert_map: torch.Tensor | None, rows: int
) -> str:
    geometry, plans = experts.geometry, all_plans(experts.geometry)
    routed = geometry.experts if expert_map is None else len(expert_map)
    shape = LayerShape("plain", routed, geometry.hidden, geometry.intermediate, geometry.top_k)
    calls = workload.make_calls(shape, rows, str(experts.device))
    built_in = choose_plan(geometry, rows, routed)
    index = plans.index(built_in)
    arms: dict[str, list[Callable[[], torch.Tensor]]] = {
        plan.name: [
            partial(experts, *call[:3], expert_map, workspace=workspace, plan=plan)
            for call in calls
        ]
        for plan in plans[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
    }
    bits = arms[built_in.name][0]().view(torch.int16)
    for name, (call, *_) in arms.items():
        if not torch.equal(call().view(torch.int16), bits):
            raise Refusal(
                f"the plans {name} and {built_in.name} give different bits at {rows} rows",
                "the same bits under every plan",
                f"unset {SWITCH}_TUNE and report this fault in dsv41-moe",
            )
    times = timing.microseconds(arms)
    times[built_in.name] /= _MARGIN
    return min(times, key=times.__getitem__)


def race(
    experts: Experts, workspace: Workspace, expert_map: torch.Tensor | None, chunk: int
) -> list[Override]:
    """A plan for every row count up to the chunk: the fastest at the nearest count raced."""
    experts.warm(chunk, workspace, expert_map)
    counts = _row_counts(chunk)
    ends = [0, *(isqrt(low * high) for low, high in pairwise(counts)), chunk]
    return [
        Override(last + 1, end, _winner(experts, workspace, expert_map, rows))
        for rows, (last, end) in zip(counts, pairwise(ends), strict=True)
    ]
