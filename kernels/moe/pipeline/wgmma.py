"""Hopper's inner product: weights from registers, and tokens straight from shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from dsv41_moe.kernels.moe.pipeline.board import Board
from dsv41_moe.kernels.moe.pipeline.decode import decode, fetch_piece


@gluon.constexpr_function
def sum_layout(tokens: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 256 // bits])


@gluon.constexpr_function
def _wait_text(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending}; // $0"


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
    """Each piece is decoded while those before it are multiplied.

    All have landed by the end, since ptxas serialises a loop that leaves any in flight.
    """
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, totals[0].type.layout, 32 // SHAPE.bits)
    SPARE: gl.constexpr = SHAPE.operand_registers - SHAPE.share * tokens.shape[0] // 2
    IN_FLIGHT: gl.constexpr = max(1, min(SPARE // (PIECE * SHAPE.bits // 2) - 3, 4))
    pending = totals
    fetched = fetch_piece(board, first, 0, PIECE, SHAPE)
    for index in gl.static_range(PIECES):
        current = fetched
        if index + 1 < PIECES:
            fetched = fetch_piece(board, first, index + 1, PIECE, SHAPE)
        columns = tokens.slice(index // SHAPE.share * PIECE * 32, PIECE * 32, 1).permute([1, 0])
        total = hopper.warpgroup_mma(decode(current, OPERAND), columns, pending[0], is_async=True)
        pending = pending[1:] + (total,)  # noqa: RUF005 (Gluon has no star in a tuple)
        if index >= IN_FLIGHT:
            # This frees an operand's registers. Gluon's own wait would tie up the sums.
            gl.inline_asm_elementwise(_wait_text(IN_FLIGHT), "=r", [], gl.int32, False, 1)
    landed = hopper.warpgroup_mma_wait(0, deps=pending)
    return (landed,) if SHAPE.share == 1 else landed
