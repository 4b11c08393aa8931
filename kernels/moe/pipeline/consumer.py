"""The warpgroups that decode and multiply, each its own panels of a job.

Weights are the tensor cores' first operand and tokens their narrow dimension, so one token wastes
little and decoded weights never pass through shared memory. Groups of columns are accumulated one
by one, in order, whatever the tile shape: that is why every plan gives the same bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dsv41_moe.kernels.moe.pipeline import mma, wgmma
from dsv41_moe.kernels.moe.pipeline.board import Board, Job, Outputs, take_job
from dsv41_moe.kernels.moe.pipeline.channel import Turn, first_turn, receive, release
from dsv41_moe.kernels.moe.pipeline.epilogue import finish_panel
from dsv41_moe.kernels.moe.pipeline.warps import along, leave
from dsv41_moe.kernels.moe.stages.progress import advance


@gluon.jit
def _step(
    totals: gl.tuple,
    board: Board,
    turn: Turn,
    panel: gl.tensor,
    COUNT: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """Add COUNT groups, in pieces."""
    PIECE: gl.constexpr = min(SHAPE.piece, COUNT & -COUNT)  # a tensor's size is a power of two
    PIECES: gl.constexpr = COUNT // PIECE * SHAPE.share
    receive(board.steps, turn)
    tokens = board.tokens.index(turn.slot).slice(0, totals[0].shape[1])
    first = turn.slot * SHAPE.panels + panel
    if SHAPE.wgmma:
        totals = wgmma.multiply(totals, board, first, tokens, PIECE, PIECES, SHAPE)
    else:
        totals = mma.multiply(totals, board, first, tokens, PIECE, PIECES, SHAPE)
    return totals, release(board.steps, turn)


@gluon.jit
def _run_job(
    board: Board,
    turns: gl.tuple,
    outputs: Outputs,
    job: Job,
    panel: gl.tensor,
    TOKENS: gl.constexpr,
    SHAPE: gl.constexpr,
) -> Turn:
    """Halve the tile's width for as long as its tokens still fit, and then multiply."""
    notes, turn = turns
    if TOKENS > SHAPE.narrowest and job.size <= TOKENS // 2:
        turn = _run_job(board, turns, outputs, job, panel, TOKENS // 2, SHAPE)
    else:
        TOTAL: gl.constexpr = (
            wgmma.sum_layout(TOKENS, SHAPE.bits) if SHAPE.wgmma else mma.SUM_LAYOUT
        )
        REST: gl.constexpr = SHAPE.all_groups % SHAPE.groups
        totals = (gl.zeros([64, TOKENS], gl.float32, TOTAL),) * SHAPE.share
        for _ in range(SHAPE.all_groups // SHAPE.groups):
            totals, turn = _step(totals, board, turn, panel, SHAPE.groups, SHAPE)
        if REST:
            totals, turn = _step(totals, board, turn, panel, REST, SHAPE)
        for own in gl.static_range(SHAPE.share):
            finish_panel(totals[own], board, notes.slot, outputs, job, panel + own, SHAPE)
    return turn


@gluon.jit
def consume(board: Board, outputs: Outputs, WHICH: gl.constexpr, SHAPE: gl.constexpr) -> None:
    """Take one consumer's share of the panels of each job. An expert's last block may have none."""
    PANEL: gl.constexpr = WHICH * SHAPE.share
    MAY_IDLE: gl.constexpr = PANEL >= SHAPE.last_panels
    notes, turn = first_turn(), first_turn()
    job = take_job(board, notes)
    while job.size > 0:
        if MAY_IDLE and job.block == SHAPE.blocks - 1:
            for _ in range(SHAPE.steps):
                receive(board.steps, turn)
                turn = release(board.steps, turn)
        else:
            turn = _run_job(board, (notes, turn), outputs, job, PANEL, SHAPE.tokens, SHAPE)
            if SHAPE.gated and SHAPE.overlaps:
                members = gl.arange(0, 128, along(1, 4))
                done = gl.minimum(SHAPE.all_panels - job.block * SHAPE.panels - PANEL, SHAPE.share)
                advance(outputs.progress + job.first + members, done, members < job.size)
        notes = release(board.jobs, notes)
        job = take_job(board, notes)
    leave()
