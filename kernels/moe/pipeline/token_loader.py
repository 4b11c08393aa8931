"""The two warps that copy each job's tokens, and note their scales and routes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from dsv41_moe.kernels.moe.pipeline.board import Board, Inputs, Job, take_job
from dsv41_moe.kernels.moe.pipeline.channel import Turn, acquire, after, first_turn, publish_copies
from dsv41_moe.kernels.moe.pipeline.warps import LOADER_WARPS, along, leave, opaque
from dsv41_moe.kernels.moe.stages.dependent import await_earlier_launch
from dsv41_moe.kernels.moe.stages.progress import await_progress, outlast_earlier_launches


@gluon.constexpr_function
def _copy_layout(width: int, bits: int) -> gl.BlockedLayout:
    """Eight threads along 128 bytes of a row."""
    lanes = min(8, width * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // lanes, lanes], [2, 1], [1, 0])


@gluon.jit
def _source_rows(
    sorted_routes: gl.tensor, job: Job, members: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """Members past the tile's end stand for its last token, and their sums are dropped."""
    rows = job.first + gl.minimum(members, job.size - 1)
    if SHAPE.gated:
        if SHAPE.sorted:
            rows = gl.load(sorted_routes + rows, cache_modifier=".cg")
        rows = (rows.to(gl.uint32) // SHAPE.top_k).to(gl.int32)
    return rows


@gluon.jit
def _note(
    board: Board, slot: gl.tensor, inputs: Inputs, rows: gl.tensor, SHAPE: gl.constexpr
) -> None:
    if SHAPE.sorted and not SHAPE.gated:
        async_copy.async_load(board.routes.index(slot), inputs.sorted_routes + rows)
    if SHAPE.bits == 8:
        async_copy.async_load(board.scales.index(slot), inputs.scales + rows)


@gluon.jit
def _copy_tile(
    board: Board,
    turns: gl.tuple,
    inputs: Inputs,
    job: Job,
    noted: gl.tensor,
    TOKENS: gl.constexpr,
    SHAPE: gl.constexpr,
) -> Turn:
    """Halve the tile's width for as long as its tokens still fit, and then copy."""
    slot, turn = turns
    if TOKENS > SHAPE.narrowest and job.size <= TOKENS // 2:
        turn = _copy_tile(board, turns, inputs, job, noted, TOKENS // 2, SHAPE)
    else:
        WIDTH: gl.constexpr = 32 * SHAPE.groups
        COPY: gl.constexpr = _copy_layout(WIDTH, SHAPE.bits)
        members = gl.arange(0, TOKENS, gl.SliceLayout(1, COPY))
        rows = _source_rows(inputs.sorted_routes, job, members, SHAPE)
        live = members[:, None] < job.size  # the rest become zeros, with no read of L2
        _note(board, slot, inputs, noted, SHAPE)
        starts = (rows * SHAPE.inputs).to(gl.uint32)[:, None]
        for column in range(0, opaque(SHAPE.inputs), WIDTH):
            columns = column + gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]
            acquire(board.steps, turn)
            async_copy.async_load(
                board.tokens.index(turn.slot).slice(0, TOKENS),
                inputs.source + columns + starts,
                live & (columns < SHAPE.inputs) if SHAPE.inputs % WIDTH else live,
                cache_modifier=".cg",
            )
            turn = publish_copies(board.steps, turn)
    return turn


@gluon.jit
def load_tokens(board: Board, inputs: Inputs, SHAPE: gl.constexpr) -> None:
    """A ring of whole jobs already has the tokens of a tile that has been once round it."""
    members = gl.arange(0, SHAPE.tokens, along(1, LOADER_WARPS))
    FOLLOWS: gl.constexpr = SHAPE.overlaps and not SHAPE.gated
    if not FOLLOWS:
        await_earlier_launch()  # even with no job, this launch must not end first
    notes, turn, repeats = first_turn(), first_turn(), 0
    job = take_job(board, notes)
    while job.size > 0:
        rows = _source_rows(inputs.sorted_routes, job, members, SHAPE)
        if FOLLOWS and repeats == 0:
            await_progress(inputs.progress + rows, SHAPE.ready)
        if SHAPE.stages % SHAPE.steps == 0 and repeats >= SHAPE.stages // SHAPE.steps:
            _note(board, notes.slot, inputs, rows, SHAPE)
            for _ in range(opaque(SHAPE.steps)):
                acquire(board.steps, turn)
                turn = publish_copies(board.steps, turn)
        else:
            turn = _copy_tile(board, (notes.slot, turn), inputs, job, rows, SHAPE.tokens, SHAPE)
        notes, first = after(board.jobs, notes), job.first
        job = take_job(board, notes)
        repeats = gl.where(job.first == first, repeats + 1, 0)
    if FOLLOWS:
        outlast_earlier_launches()
    leave()
