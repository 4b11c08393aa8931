"""All that is prepared for the layers of one geometry."""

from collections.abc import Sequence

import msgspec

from dsv41_moe.adapter.notation import Override, format_sizes
from dsv41_moe.adapter.planning.capacities import default_ladder, fit
from dsv41_moe.adapter.planning.graphs import Limits, cover, ungraphed_batches
from dsv41_moe.adapter.planning.table import assign_plans
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.kernels.plans import (
    PLANS,
    Geometry,
    Precision,
    Schedule,
    chunk_rows,
    scratch_bytes,
)


class LayerPlan(msgspec.Struct, frozen=True):
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    precision: Precision
    capacities: list[int]
    launch_limit: int
    chunk: int
    dropped: list[int]
    uncovered_rows: list[int]
    ungraphed_batches: list[int]
    graph_remedy: str
    scratch_bytes: int
    plans: list[Override]

    def schedule(self) -> Schedule:
        return Schedule((run.last, PLANS[run.plan]) for run in self.plans)

    def summary(self) -> str:
        return (
            f"{self.experts} experts of {self.hidden} x {self.intermediate}, top-{self.top_k}, "
            f"{self.precision}: {len(self.capacities)} capacities, chunk {self.chunk}"
        )

    def table(self) -> str:
        """The plans, as DSV41_MOE_PLAN_TABLE would give them."""
        return ",".join(f"{run.first}-{run.last}={run.plan}" for run in self.plans)

    def warnings(self) -> list[str]:
        """What will run slower than it might, and what mends it."""
        messages = (
            (
                self.dropped,
                f"Dropped the capacities %s, since one launch can run {self.launch_limit} rows. "
                f"Batches above {self.chunk} rows run in chunks; "
                f"see {SWITCH}_SCRATCH_MB and {SWITCH}_LADDER.",
            ),
            (
                self.uncovered_rows,
                "The graphs of %s rows have no plan of their own, and borrow a larger one's. "
                f"To cover them, unset {SWITCH}_GRAPH_BS.",
            ),
            (
                self.ungraphed_batches,
                "The engine runs decode batches of %s requests with no CUDA graph. "
                f"To capture them, {self.graph_remedy}.",
            ),
        )
        return [message % format_sizes(sizes) for sizes, message in messages if sizes]


def plan_layer(
    geometry: Geometry,
    routed_experts: int,
    limits: Limits,
    settings: Settings,
    tuned: Sequence[Override] = (),
) -> LayerPlan:
    """`routed_experts` counts those of all ranks. The plan table comes ahead of a `tuned` one."""
    coverage = cover(limits, settings.graph_bs)
    launch_limit = chunk_rows(geometry, settings.scratch_limit)
    ladder = default_ladder(limits.max_tokens, limits.gather.rows(limits.max_tokens), launch_limit)
    asked = coverage.rows.union(settings.ladder or ladder)
    fitted = fit(asked, launch_limit)
    table = (*settings.plan_table, *tuned)
    return LayerPlan(
        experts=geometry.experts,
        hidden=geometry.hidden,
        intermediate=geometry.intermediate,
        top_k=geometry.top_k,
        precision=geometry.precision,
        capacities=fitted.capacities,
        launch_limit=launch_limit,
        chunk=fitted.chunk,
        dropped=fitted.dropped,
        uncovered_rows=sorted(coverage.left_out - asked),
        ungraphed_batches=ungraphed_batches(limits),
        graph_remedy=limits.graph_remedy,
        scratch_bytes=scratch_bytes(geometry, fitted.chunk),
        plans=assign_plans(geometry, routed_experts, fitted.capacities, table),
    )
