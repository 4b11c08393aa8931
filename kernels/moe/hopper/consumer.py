"""The warpgroups that decode and multiply, each its own panels of a job.

Weights are wgmma's register operand and tokens its narrow dimension, so one token wastes little and
decoded weights never pass through shared memory. Groups of columns are accumulated one by one, in
order, whatever the tile shape: that is why every plan gives the same bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from dsv41_moe.kernels.moe.hopper.board import Board, Job, Outputs, take_job
from dsv41_moe.kernels.moe.hopper.channel import Turn, first_turn, receive, release
from dsv41_moe.kernels.moe.hopper.decode import decode, fetch
from dsv41_moe.kernels.moe.hopper.epilogue import finish_panel
from dsv41_moe.kernels.moe.hopper.warps import along, leave
from dsv41_moe.kernels.moe.stages.progress import advance


@gluon.constexpr_function
def _wait_text(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending}; // $0"


@gluon.jit
def _fetch(
    board: Board, first: gl.tensor, INDEX: gl.constexpr, PIECE: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """A step's pieces go through a consumer's panels, and then on to the next columns."""
    at = first + INDEX % SHAPE.share
    GROUP: gl.constexpr = INDEX // SHAPE.share * PIECE
    return fetch(board.codes.index(at), board.residuals.index(at), GROUP, PIECE)


@gluon.jit
def _step(
    totals: gl.tuple,
    board: Board,
    turn: Turn,
    panel: gl.tensor,
    COUNT: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """Add COUNT groups. Each piece is decoded while those before it are multiplied.

    All have landed by the end, since ptxas serialises a loop that leaves any in flight.
    """
    TOKENS: gl.constexpr = totals[0].shape[1]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, totals[0].type.layout, 32 // SHAPE.bits)
    PIECE: gl.constexpr = min(SHAPE.piece, COUNT & -COUNT)  # a tensor's size is a power of two
    PIECES: gl.constexpr = COUNT // PIECE * SHAPE.share
    SPARE: gl.constexpr = SHAPE.operand_registers - SHAPE.share * TOKENS // 2
    IN_FLIGHT: gl.constexpr = max(1, min(SPARE // (PIECE * SHAPE.bits // 2) - 3, 4))
    receive(board.steps, turn)
    tokens = board.tokens.index(turn.slot).slice(0, TOKENS)
    first = turn.slot * SHAPE.panels + panel
    pending = totals
    fetched = _fetch(board, first, 0, PIECE, SHAPE)
    for index in gl.static_range(PIECES):
        current = fetched
        if index + 1 < PIECES:
            fetched = _fetch(board, first, index + 1, PIECE, SHAPE)
        columns = tokens.slice(index // SHAPE.share * PIECE * 32, PIECE * 32, 1).permute([1, 0])
        total = hopper.warpgroup_mma(decode(current, OPERAND), columns, pending[0], is_async=True)
        pending = pending[1:] + (total,)  # noqa: RUF005 (Gluon has no star in a tuple)
        if index >= IN_FLIGHT:
            # This frees an operand's registers. Gluon's own wait would tie up the sums.
            gl.inline_asm_elementwise(_wait_text(IN_FLIGHT), "=r", [], gl.int32, False, 1)
    landed = hopper.warpgroup_mma_wait(0, deps=pending)
    return (landed,) if SHAPE.share == 1 else landed, release(board.steps, turn)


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
        TOTAL: gl.constexpr = gl.NVMMADistributedLayout(
            [3, 0], [4, 1], [16, TOKENS, 256 // SHAPE.bits]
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
    MAY_IDLE: gl.constexpr = PANEL > (SHAPE.all_panels - 1) % SHAPE.panels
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
