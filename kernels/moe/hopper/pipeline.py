"""The main loop: a ring of asynchronous copies feeding decode and wgmma.

Weights are wgmma's register operand and tokens its narrow dimension, so one token wastes little and
decoded weights never pass through shared memory. Groups of columns are accumulated one by one, in
order, whatever the tile shape: that is why every plan gives the same bits.

A stream is a pair: a ring in shared memory, and pointers to the first step's worth of its source.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from dsv41_moe.kernels.moe.hopper.decode import GROUP_RESIDUALS, GROUP_WORDS, decode

# Triton 3.6 has the second names.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def copy_layout(width: int, bits: int, warps: int) -> gl.BlockedLayout:
    """Threads side by side along rows of `width` elements, with 16 bytes each."""
    vector = 128 // bits
    lanes = min(32, width // vector)
    across = min(warps, width // (vector * lanes))
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.jit
def weight_stream(
    packed: gl.tensor,
    expert: gl.tensor,
    block: gl.tensor,
    GROUP_SIZE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """A block's codes or residuals, which have GROUP_SIZE elements to a group of a panel."""
    ELEMENT: gl.constexpr = packed.dtype.element_ty
    WIDTH: gl.constexpr = SHAPE.groups * GROUP_SIZE
    PANEL_SIZE: gl.constexpr = SHAPE.all_groups * GROUP_SIZE
    COPY: gl.constexpr = copy_layout(WIDTH, ELEMENT.primitive_bitwidth, gl.num_warps())
    panels = block * SHAPE.panels + gl.arange(0, SHAPE.panels, gl.SliceLayout(1, COPY))
    if SHAPE.all_panels % SHAPE.panels:  # the last block repeats a panel, and stores none of it
        panels = gl.minimum(panels, SHAPE.all_panels - 1)
    starts = packed + (expert * SHAPE.all_panels + panels).to(gl.int64) * PANEL_SIZE
    ring = gl.allocate_shared_memory(
        ELEMENT, [SHAPE.stages, SHAPE.panels, WIDTH], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    return ring, starts[:, None] + gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def token_stream(starts: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Rows of activations, from a column of pointers to them in `copy_layout`."""
    ELEMENT: gl.constexpr = starts.dtype.element_ty
    BITS: gl.constexpr = ELEMENT.primitive_bitwidth
    WIDTH: gl.constexpr = 32 * SHAPE.groups
    SWIZZLE: gl.constexpr = 64 if WIDTH * BITS == 512 else 128
    ring = gl.allocate_shared_memory(
        ELEMENT, [SHAPE.stages, starts.shape[0], WIDTH], gl.NVMMASharedLayout(SWIZZLE, BITS)
    )
    return ring, starts + gl.arange(0, WIDTH, gl.SliceLayout(0, starts.type.layout))[None, :]


@gluon.jit
def _fetch(
    stream: gl.tuple,
    live: gl.tensor,
    slot: gl.tensor,
    group: gl.tensor,
    COUNT: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """Start copying COUNT groups, from `group` on, into a slot. Rows not `live` become zeros."""
    ring, pointers = stream
    GROUP_SIZE: gl.constexpr = pointers.shape[1] // SHAPE.groups
    if COUNT < SHAPE.groups:
        columns = gl.arange(0, pointers.shape[1], gl.SliceLayout(0, pointers.type.layout))
        inside = (columns < COUNT * GROUP_SIZE)[None, :]
        mask = inside if live is None else inside & live
    else:
        mask = live
    async_load(ring.index(slot), pointers + group * GROUP_SIZE, mask, cache_modifier=".cg")


@gluon.jit
def prime(stream: gl.tuple, live: gl.tensor, SHAPE: gl.constexpr, COMMIT: gl.constexpr) -> None:
    """Start filling all slots but one. The last stream to be primed commits the copies."""
    for slot in gl.static_range(SHAPE.stages - 1):
        if slot == 0:
            _fetch(stream, live, 0, 0, SHAPE.head, SHAPE)
        elif SHAPE.head + slot * SHAPE.groups <= SHAPE.all_groups:
            _fetch(stream, live, slot, SHAPE.head + (slot - 1) * SHAPE.groups, SHAPE.groups, SHAPE)
        if COMMIT:
            async_copy.commit_group()


@gluon.jit
def _step(
    total: gl.tensor,
    streams: gl.tuple,
    live: gl.tensor,
    step: gl.tensor,
    COUNT: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tensor:
    codes, residuals, tokens = streams
    RUN: gl.constexpr = 32 // tokens[0].dtype.primitive_bitwidth
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, RUN)
    PIECE: gl.constexpr = COUNT & -COUNT  # tensors come in powers of two, and a short step may not
    async_copy.wait_group(SHAPE.stages - 2)
    _barrier()
    hopper.fence_async_shared()
    slot = step % SHAPE.stages
    pending = total
    for group in gl.static_range(0, COUNT, PIECE):
        weights = decode(
            codes[0].index(slot).slice(group * GROUP_WORDS, PIECE * GROUP_WORDS, 1),
            residuals[0].index(slot).slice(group * GROUP_RESIDUALS, PIECE * GROUP_RESIDUALS, 1),
            OPERAND,
        )
        columns = tokens[0].index(slot).slice(group * 32, PIECE * 32, 1).permute([1, 0])
        pending = hopper.warpgroup_mma(weights, columns, pending, is_async=True)
    # Every warp has passed the barrier, so the previous step's slot is free.
    ahead = SHAPE.head + (step + SHAPE.stages - 2) * SHAPE.groups
    # Before 3.8, Triton fails on a copy in a branch that it finds dead, so none may be emitted.
    EARLIEST: gl.constexpr = 1 if SHAPE.head < COUNT else 0
    FIRST_AHEAD: gl.constexpr = SHAPE.head + (EARLIEST + SHAPE.stages - 2) * SHAPE.groups
    if FIRST_AHEAD < SHAPE.all_groups and ahead < SHAPE.all_groups:
        free = (step + SHAPE.stages - 1) % SHAPE.stages
        _fetch(codes, None, free, ahead, SHAPE.groups, SHAPE)
        _fetch(residuals, None, free, ahead, SHAPE.groups, SHAPE)
        _fetch(tokens, live, free, ahead, SHAPE.groups, SHAPE)
    async_copy.commit_group()
    return hopper.warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def multiply(
    total: gl.tensor, streams: gl.tuple, live: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """Add weights times tokens to `total`, from primed streams of codes, residuals and tokens."""
    SHORT: gl.constexpr = 1 if SHAPE.head < SHAPE.groups else 0
    if SHORT:
        total = _step(total, streams, live, 0, SHAPE.head, SHAPE)
    for step in range(SHORT, SHORT + SHAPE.all_groups // SHAPE.groups):
        total = _step(total, streams, live, step, SHAPE.groups, SHAPE)
    return total
