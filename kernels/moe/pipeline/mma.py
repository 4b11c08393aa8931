"""The inner product of every other GPU: mma.sync, with both operands in registers.

Each warp has the same sixteen rows of a panel as under wgmma, in the same registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from dsv41_moe.kernels.moe.pipeline.board import Board
from dsv41_moe.kernels.moe.pipeline.decode import decode, fetch_piece

SUM_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


@gluon.jit
def multiply(
    totals: gl.tuple,
    board: Board,
    first: gl.tensor,
    tokens: gl.shared_memory_descriptor,
    PIECE: gl.constexpr,
    PIECES: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """A consumer's panels share each load of the tokens."""
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUM_LAYOUT, 32 // SHAPE.bits)
    TOKENS: gl.constexpr = gl.DotOperandLayout(1, SUM_LAYOUT, 32 // SHAPE.bits)
    for index in gl.static_range(PIECES):
        if index % SHAPE.share == 0:
            stored = tokens.slice(index // SHAPE.share * PIECE * 32, PIECE * 32, 1)
            columns = stored.permute([1, 0]).load(TOKENS)
        weights = decode(fetch_piece(board, first, index, PIECE, SHAPE), WEIGHTS)
        totals = totals[1:] + (mma_v2(weights, columns, totals[0]),)  # noqa: RUF005 (no star)
    return totals
