"""The two warps that claim a program's jobs and copy their weights.

They wait for no token, so the second GEMM's weights stream in while the first still runs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dsv41_moe.kernels.moe.pipeline.board import GROUP_RESIDUALS, GROUP_WORDS, Board, post_job
from dsv41_moe.kernels.moe.pipeline.channel import Turn, acquire, first_turn, publish_copies
from dsv41_moe.kernels.moe.pipeline.warps import copy_run, leave, opaque
from dsv41_moe.kernels.moe.stages.dependent import await_earlier_launch, let_next_launch_start
from dsv41_moe.kernels.moe.stages.ids import local_experts
from dsv41_moe.kernels.moe.stages.tiles import FIRST_DRAWN, SECOND_DRAWN, TILES, read_tile


@gluon.jit
def _step(
    board: Board,
    turn: Turn,
    sources: gl.tuple,
    panels: gl.tensor,
    COUNT: gl.constexpr,
    SHAPE: gl.constexpr,
) -> Turn:
    """COUNT groups of each panel."""
    codes, residuals = sources
    WHOLE: gl.constexpr = COUNT == SHAPE.groups
    acquire(board.steps, turn)
    for panel in gl.static_range(SHAPE.panels):
        if panel < SHAPE.last_panels or panel < panels:
            at = turn.slot * SHAPE.panels + panel
            copy_run(
                board.codes.index(at),
                codes + panel * SHAPE.all_groups * GROUP_WORDS,
                None if WHOLE else COUNT * GROUP_WORDS,
            )
            copy_run(
                board.residuals.index(at),
                residuals + panel * SHAPE.all_groups * GROUP_RESIDUALS,
                None if WHOLE else COUNT * GROUP_RESIDUALS,
            )
    return publish_copies(board.steps, turn)


@gluon.jit
def _job(
    board: Board,
    turns: gl.tuple,
    weights: gl.tuple,
    tile: gl.tuple,
    block: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    codes, residuals, exponents, bias = weights
    size, expert, first = tile
    job, step = turns
    next_job = post_job(board, job, size, block, first)
    start = expert * SHAPE.all_panels + block * SHAPE.panels
    panels = SHAPE.all_panels - block * SHAPE.panels
    for panel in gl.static_range(SHAPE.panels):
        if panel < SHAPE.last_panels or panel < panels:
            at, row = job.slot * SHAPE.panels + panel, 64 * (start + panel)
            copy_run(board.exponents.index(at), exponents + row, None)
            if SHAPE.biased:
                copy_run(board.bias.index(at), bias + row, None)
    group = start.to(gl.int64) * SHAPE.all_groups
    codes += group * GROUP_WORDS
    residuals += group * GROUP_RESIDUALS
    for _ in range(opaque(SHAPE.all_groups // SHAPE.groups)):
        step = _step(board, step, (codes, residuals), panels, SHAPE.groups, SHAPE)
        codes += SHAPE.groups * GROUP_WORDS
        residuals += SHAPE.groups * GROUP_RESIDUALS
    REST: gl.constexpr = SHAPE.all_groups % SHAPE.groups
    if REST:
        step = _step(board, step, (codes, residuals), panels, REST, SHAPE)
    return next_job, step


@gluon.jit
def _claim_tiles(
    board: Board, turns: gl.tuple, weights: gl.tuple, tables: gl.tuple, SHAPE: gl.constexpr
) -> gl.tuple:
    """Jobs are numbered by tile and then block. Each program is dealt some, and draws more."""
    tiles, header = tables
    DRAWN: gl.constexpr = FIRST_DRAWN if SHAPE.gated else SECOND_DRAWN
    # Volatile loads stay where they are, so that the first two travel together.
    jobs = gl.load(header + TILES, volatile=True) * SHAPE.blocks
    index, dealt = gl.program_id(0), gl.num_programs(0)
    end = index + 1
    if SHAPE.dealt:
        dealt = gl.maximum(jobs - jobs // 100 * (100 - SHAPE.dealt), dealt)
        hand, rest = dealt // gl.num_programs(0), dealt % gl.num_programs(0)
        index, end = index * hand + gl.minimum(index, rest), end * hand + gl.minimum(end, rest)
    entry = gl.load(tiles + index // SHAPE.blocks, volatile=True)
    while index < jobs:
        tile = index // SHAPE.blocks
        turns = _job(board, turns, weights, read_tile(entry), index % SHAPE.blocks, SHAPE)
        index += 1
        if index == end:
            index = dealt
            if dealt < jobs:
                index += gl.atomic_add(header + DRAWN, SHAPE.run, sem="relaxed")
            end = index + SHAPE.run
        if index < jobs and index // SHAPE.blocks != tile:
            entry = gl.load(tiles + index // SHAPE.blocks, volatile=True)
    return turns


@gluon.jit
def _take_routes(
    board: Board, turns: gl.tuple, weights: gl.tuple, call: gl.tuple, SHAPE: gl.constexpr
) -> gl.tuple:
    """With no sort, each route is a tile, at the position of its own number."""
    jobs = call[0] * SHAPE.top_k * SHAPE.blocks
    for index in range(gl.program_id(0), jobs, gl.num_programs(0)):
        route = index // SHAPE.blocks
        expert, _ = local_experts(call[1], route, route >= 0, SHAPE.experts)
        if expert >= 0:
            tile = (gl.to_tensor(1), expert, route)
            turns = _job(board, turns, weights, tile, index % SHAPE.blocks, SHAPE)
    return turns


@gluon.jit
def load_weights(
    board: Board, weights: gl.tuple, tables: gl.tuple, call: gl.tuple, SHAPE: gl.constexpr
) -> None:
    if SHAPE.gated:
        await_earlier_launch()
    let_next_launch_start()
    turns = (first_turn(), first_turn())
    if SHAPE.sorted:
        turns = _claim_tiles(board, turns, weights, tables, SHAPE)
    else:
        turns = _take_routes(board, turns, weights, call, SHAPE)
    nothing = gl.to_tensor(0)
    post_job(board, turns[0], nothing, nothing, nothing)
    leave()
