"""The weighted sum of each token's experts, in slot order, and the count of calls and rows."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsv41_moe.kernels.moe.call import Batch
from dsv41_moe.kernels.moe.submit import Submit, launch_now
from dsv41_moe.kernels.moe.workspace import Buffers

_COLUMNS = 1024


@triton.jit(do_not_specialize=["calls"], do_not_specialize_on_alignment=["weights"])
def _combine(
    partials: tl.tensor,
    route_experts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    counters: tl.tensor,
    calls: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    gdc_launch_dependents()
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
    for slot in tl.static_range(TOP_K):
        served += (tl.load(route_experts + first + slot, cache_modifier=".cg") >= 0,)
        factors += (tl.load(weights + first + slot).to(tl.float32),)
    gdc_wait()
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        partial = tl.load(partials + (first + slot) * HIDDEN + columns, inside & served[slot], 0.0)
        total = tl.fma(tl.where(served[slot], factors[slot], 0.0), partial.to(tl.float32), total)
    tl.store(out + token * HIDDEN + columns, total.to(tl.bfloat16), inside)


def combine(batch: Batch, buffers: Buffers, submit: Submit = launch_now) -> None:
    """Sum `buffers.partials` into `batch.out`. A route with no expert here adds nothing."""
    rows, hidden = batch.out.shape
    submit(
        _combine,
        (rows * triton.cdiv(hidden, _COLUMNS),),
        buffers.partials,
        buffers.route_experts,
        batch.topk_weights,
        batch.out,
        batch.counters,
        batch.calls,
        hidden,
        batch.topk_ids.shape[1],
        _COLUMNS,
    )
