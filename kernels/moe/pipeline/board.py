"""A program's shared memory, through which its loaders feed its consumers, and its two ends."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dsv41_moe.kernels.moe.pipeline.channel import (
    Channel,
    Turn,
    acquire,
    open_channel,
    publish,
    receive,
)
from dsv41_moe.kernels.moe.pipeline.warps import LOADER_THREADS, along
from dsv41_moe.kernels.moe.stages.tiles import read_tile, tile_entry

GROUP_WORDS = gl.constexpr(256)
"""int32 words of codes in one group of one panel."""
GROUP_RESIDUALS = gl.constexpr(32)
"""Pairs of residuals in one group of one panel: each four threads share one."""
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Job(NamedTuple):
    """A block of an expert's rows, by a tile of its tokens. One of no tokens ends the program."""

    size: gl.tensor
    block: gl.tensor
    first: gl.tensor
    """The tile's position."""


class Inputs(NamedTuple):
    """What the loader of tokens reads in global memory."""

    source: gl.tensor
    scales: gl.tensor
    sorted_routes: gl.tensor
    progress: gl.tensor


class Outputs(NamedTuple):
    """Where the consumers write, and the activation's numbers."""

    target: gl.tensor
    activation: gl.tuple
    progress: gl.tensor


class Board(NamedTuple):
    """What belongs to a panel lies at `slot * panels + panel`, and all else at `slot`.

    A job's notes, from `exponents` on, are complete once its first step is.
    """

    steps: Channel
    codes: gl.shared_memory_descriptor
    residuals: gl.shared_memory_descriptor
    tokens: gl.shared_memory_descriptor
    jobs: Channel
    entries: gl.shared_memory_descriptor
    exponents: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor
    routes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


@gluon.jit
def _slots(ELEMENT: gl.constexpr, SLOTS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(ELEMENT, [SLOTS, SIZE], FLAT)


@gluon.jit
def open_board(pairs: gl.tensor, bias: gl.tensor, SHAPE: gl.constexpr) -> Board:
    STEPS: gl.constexpr = SHAPE.stages * SHAPE.panels
    JOBS: gl.constexpr = SHAPE.jobs * SHAPE.panels
    TOKEN: gl.constexpr = gl.float8e4nv if SHAPE.bits == 8 else gl.bfloat16
    SWIZZLE: gl.constexpr = gl.NVMMASharedLayout(
        min(128, 4 * SHAPE.groups * SHAPE.bits), SHAPE.bits
    )
    TOKEN_WRITERS: gl.constexpr = 1 if SHAPE.quantizes else LOADER_THREADS
    return Board(
        open_channel(SHAPE.stages, LOADER_THREADS + TOKEN_WRITERS, SHAPE.consumers),
        _slots(gl.int32, STEPS, SHAPE.groups * GROUP_WORDS),
        _slots(pairs.dtype.element_ty, STEPS, SHAPE.groups * GROUP_RESIDUALS),
        gl.allocate_shared_memory(TOKEN, [SHAPE.stages, SHAPE.tokens, 32 * SHAPE.groups], SWIZZLE),
        open_channel(SHAPE.jobs, 1, SHAPE.consumers),
        _slots(gl.int64, SHAPE.jobs, 1),
        _slots(gl.uint8, JOBS, 64),
        _slots(bias.dtype.element_ty, JOBS, 64),
        _slots(gl.int32, SHAPE.jobs, SHAPE.tokens),
        _slots(gl.float32, SHAPE.jobs, SHAPE.tokens),
    )


@gluon.jit
def post_job(board: Board, turn: Turn, size: gl.tensor, block: gl.tensor, first: gl.tensor) -> Turn:
    entry = gl.full([1], tile_entry(size, block, first), gl.int64, along(1, gl.num_warps()))
    acquire(board.jobs, turn)
    board.entries.index(turn.slot).store(entry)
    return publish(board.jobs, turn)


@gluon.jit
def take_job(board: Board, turn: Turn) -> Job:
    receive(board.jobs, turn)
    return Job(*read_tile(board.entries.index(turn.slot).load(along(1, gl.num_warps())).item()))
