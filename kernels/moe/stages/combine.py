"""The weighted sum of each token's experts, in slot order, the counters and the fault word."""

import triton
import triton.language as tl

from dsv41_moe.kernels.moe.stages.dependent import await_earlier_launch, let_next_launch_start
from dsv41_moe.kernels.moe.stages.ids import ID_ARGUMENTS, local_experts
from dsv41_moe.kernels.moe.step import Step, ceil_div
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Geometry

_COLUMNS = 1024


@triton.jit(
    do_not_specialize=["map_size", "calls", "bad_id_word"],
    do_not_specialize_on_alignment=["topk_ids", "expert_map", "weights"],
)
def _combine(
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    map_size: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    counters: tl.tensor,
    calls: tl.tensor,
    fault: tl.tensor,
    bad_id_word: tl.tensor,
    partials: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    let_next_launch_start()
    # The second GEMM is still running, which hides a trip to host memory.
    if counters is not None and tl.program_id(0) == 0:
        which = tl.arange(0, 2)
        added = tl.where(which == 0, calls, tl.num_programs(0) // tl.cdiv(HIDDEN, COLUMNS))
        tl.atomic_add(counters + which, added.to(tl.int64), sem="relaxed")
    token = tl.program_id(0) // tl.cdiv(HIDDEN, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(HIDDEN, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < HIDDEN
    first = token * TOP_K
    served: tl.tuple = ()
    factors: tl.tuple = ()
    faulty = False
    for slot in tl.static_range(TOP_K):
        expert, bad = local_experts((topk_ids, expert_map, map_size), first + slot, True, EXPERTS)
        served += (expert >= 0,)
        faulty |= bad
        factors += (tl.load(weights + first + slot).to(tl.float32),)
    # The word may be across the bus, so only a fault touches it.
    if tl.load(fault, faulty, 1, volatile=True) == 0:
        tl.store(fault, bad_id_word)
    await_earlier_launch()
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        source = partials + (first + slot) * HIDDEN + columns
        partial = tl.load(source, inside & served[slot], 0.0, eviction_policy="evict_first")
        total = tl.fma(tl.where(served[slot], factors[slot], 0.0), partial.to(tl.float32), total)
    tl.store(out + token * HIDDEN + columns, total.to(tl.bfloat16), inside)


def combine_step(geometry: Geometry, buffers: Buffers) -> Step:
    """Sum `buffers.partials` into a batch's `out`. A route with no expert here adds nothing."""
    programs = ceil_div(geometry.hidden, _COLUMNS)
    reports = "counters", "calls", "fault", "bad_id_word"
    sizes = geometry.experts, geometry.hidden, geometry.top_k, _COLUMNS
    arguments = *ID_ARGUMENTS, "topk_weights", "out", *reports, buffers.partials, *sizes
    # Left to itself, ptxas saves registers by waiting for one partial sum after another.
    options = {"maxnreg": 32 + 6 * geometry.top_k}
    return Step(_combine, lambda rows: rows * programs, arguments, options)
