"""How far each position has come, so that a stage can start before the one before it has ended.

Routing clears a position's word. The first GEMM adds one for each panel that it has written, and
the quantiser adds one more. No wait is for a program that has yet to start, since a dependent
launch starts only after every program of the launch before it has.
"""

import triton
import triton.language as tl

from dsv41_moe.kernels.moe.stages.dependent import await_earlier_launch
from dsv41_moe.kernels.moe.step import ceil_div
from dsv41_moe.kernels.plans import PANEL, Geometry

_SPIN = tl.constexpr("""{
    .reg .pred early;
    again: ld.acquire.gpu.global.b32 $0, [$1];
    setp.lt.s32 early, $0, $2;
    @early nanosleep.u32 64;
    @early bra again;
}""")


def when_activated(geometry: Geometry) -> int:
    """A position's progress once the first GEMM is done with it: that GEMM's count of panels."""
    return ceil_div(2 * geometry.intermediate, PANEL)


@triton.jit
def await_progress(words: tl.tensor, least: tl.constexpr) -> None:
    """Then any of these warps may read what was written for these positions."""
    tl.inline_asm_elementwise(_SPIN, "=&r,l,r", [words.to(tl.int64), least], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def advance(words: tl.tensor, count: tl.tensor, live: tl.tensor) -> None:
    """Publish what these warps have written for the `live` positions."""
    tl.debug_barrier()
    tl.atomic_add(words, count, live, sem="release")


@triton.jit
def outlast_earlier_launches() -> None:
    """A launch that waits for positions must still not end before the launch before it."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_earlier_launch()
