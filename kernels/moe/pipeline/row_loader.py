"""In place of the token loader, where a tile is one bf16 row that must become FP8 on its way.

Each program quantises for itself, which for a few rows is quicker than a launch that does it once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from dsv41_moe.kernels.moe.pipeline.board import FLAT, Board, Inputs, take_job
from dsv41_moe.kernels.moe.pipeline.channel import acquire, after, first_turn, publish
from dsv41_moe.kernels.moe.pipeline.warps import LOADER_WARPS, along, copy_run, leave
from dsv41_moe.kernels.moe.stages.dependent import await_earlier_launch
from dsv41_moe.kernels.moe.stages.quantize import magnitudes, row_scale

_LARGER = gl.constexpr("max.NaN.xorsign.abs.bf16x2 $0, $1, $2;")


@gluon.constexpr_function
def _layout(width: int) -> gl.BlockedLayout:
    """Threads side by side along a step, with as few elements each as make a word of FP8."""
    size = max(4, width // 64)
    lanes = min(32, width // size)
    across = width // (size * lanes)
    return gl.BlockedLayout([1, size], [32 // lanes, lanes], [2 // across, across], [1, 0])


@gluon.jit
def _stage(
    staged: gl.shared_memory_descriptor, source: gl.tensor, row: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """Fetch a row, and return its scale and the inverse."""
    WIDTH: gl.constexpr = staged.shape[1]
    COLUMNS: gl.constexpr = gl.SliceLayout(0, _layout(WIDTH))
    source += row * SHAPE.inputs
    for step in range(SHAPE.inputs // WIDTH):
        copy_run(staged.index(step), source + step * WIDTH, None)
    if SHAPE.inputs % WIDTH:
        LAST: gl.constexpr = SHAPE.steps - 1
        copy_run(staged.index(LAST), source + LAST * WIDTH, SHAPE.inputs % WIDTH)
    async_copy.commit_group()
    async_copy.wait_group(0)
    peaks = staged.index(0).load(COLUMNS)
    for step in range(1, SHAPE.steps):
        both = [peaks, staged.index(step).load(COLUMNS)]
        peaks = gl.inline_asm_elementwise(_LARGER, "=r,r,r", both, gl.bfloat16, True, 2)
    return row_scale(gl.max(magnitudes(peaks), 0))


@gluon.jit
def quantize_rows(board: Board, inputs: Inputs, SHAPE: gl.constexpr) -> None:
    WIDTH: gl.constexpr = 32 * SHAPE.groups
    LAYOUT: gl.constexpr = _layout(WIDTH)
    ROUTES: gl.constexpr = SHAPE.top_k if SHAPE.gated else 1
    staged = gl.allocate_shared_memory(gl.bfloat16, [SHAPE.steps, WIDTH], FLAT)
    notes, turn = first_turn(), first_turn()
    # The likely row is asked for ahead of the job, or it would queue behind the weights.
    row = gl.program_id(0) // SHAPE.blocks // ROUTES
    await_earlier_launch()
    scale, inverse = _stage(staged, inputs.source, row, SHAPE)
    job = take_job(board, notes)
    while job.size > 0:
        if job.first // ROUTES != row:
            row = job.first // ROUTES
            scale, inverse = _stage(staged, inputs.source, row, SHAPE)
        scales = gl.full([SHAPE.tokens], scale, gl.float32, along(1, LOADER_WARPS))
        board.scales.index(notes.slot).store(scales)
        for step in range(SHAPE.steps):
            values = staged.index(step).load(gl.SliceLayout(0, LAYOUT)).to(gl.float32) * inverse
            acquire(board.steps, turn)
            tokens = values.to(gl.float8e4nv)[None, :].broadcast_to([SHAPE.tokens, WIDTH])
            board.tokens.index(turn.slot).store(tokens)
            if SHAPE.wgmma:
                hopper.fence_async_shared()
            turn = publish(board.steps, turn)
        notes = after(board.jobs, notes)
        job = take_job(board, notes)
    leave()
