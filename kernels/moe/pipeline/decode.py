"""From packed words in shared memory to a tensor core's operand, with no data crossing threads.

`fragments.WORD_LAYOUTS` places the bits that the PTX here picks up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dsv41_moe.kernels.moe.pipeline.board import GROUP_RESIDUALS, GROUP_WORDS, Board

# Magnitudes are the low three bits of each nibble, and index a table of eight E4M3 bytes, which is
# 0, 0.5, 1, 1.5 and 2, 3, 4, 6 times 2**-5 with the residual added to each exponent but zero's.
# The signs of weights 0 to 3 are bit 7 of each byte, and those of weights 4 to 7 are bit 3.
# dp2a shifts by 16, off the pipe that the rest crowds. mul.hi would stall the tensor cores.
_E4M3_WORD = """
    mad.lo.u32 small, {row}, 0x08080800, 0x14100800;
    mad.lo.u32 large, {row}, 0x08080808, 0x24201c18;
    and.b32 index, {word}, 0x77777777;
    prmt.b32 looked_up, small, large, index;
    lop3.b32 {0}, {word}, 0x80808080, looked_up, 0xea;
    dp2a.lo.u32.u32 index, index, 0x100, 0;
    prmt.b32 looked_up, small, large, index;
    shl.b32 signs, {word}, 4;
    lop3.b32 {1}, signs, 0x80808080, looked_up, 0xea;
"""
_E4M3_PAIR = """
    .reg .b32 upper, lower, small, large, index, looked_up, signs;
    and.b32 upper, {pair}, 15;
    shr.u32 lower, {pair}, 4;
"""

# An E2M1 code in bits 15, 8, 7 and 6 of a bf16 is its value times 2**-126, denormal included. The
# residual is the exponent field of the factor that scales it. Registers 0 to 2 are a rotation and a
# mask away. Register 3 has the bits that are left, and one multiplication moves each to its place.
# Only Hopper and later have mul.bf16x2. Adding -0 changes no product.
_BF16_WORD = """
    mov.b32 factor, {{{row}, {row}}};
    and.b32 codes, {word}, 0x81c081c0;
    fma.rn.bf16x2 {0}, codes, factor, zeros;
    shf.r.wrap.b32 codes, {word}, {word}, 3;
    and.b32 codes, codes, 0x81c081c0;
    fma.rn.bf16x2 {1}, codes, factor, zeros;
    shf.r.wrap.b32 codes, {word}, {word}, 6;
    and.b32 codes, codes, 0x81c081c0;
    fma.rn.bf16x2 {2}, codes, factor, zeros;
    and.b32 codes, {word}, 0x001b001b;
    mul.lo.u32 codes, codes, 0x1084;
    and.b32 codes, codes, 0x81c081c0;
    fma.rn.bf16x2 {3}, codes, factor, zeros;
"""
_BF16_PAIR = """
    .reg .b16 upper, lower;
    .reg .b32 factor, codes, zeros;
    mov.b32 zeros, 0x80008000;
    prmt.b32 factor, {pair}, 0, 0x4140;
    shl.b32 factor, factor, 7;
    mov.b32 {{upper, lower}}, factor;
"""


def _program(pair: str, word: str, registers: int) -> tuple[gl.constexpr, gl.constexpr]:
    """PTX that makes `registers` of each of a thread's two words, and its constraints.

    It makes sixteen weights, so it is handed eight copies of each word and sixteen of the pair.
    """
    first = 2 * registers
    text = pair.format(pair=f"${first + 16}")
    for half, row in enumerate(("upper", "lower")):
        results = (f"${half * registers + index}" for index in range(registers))
        text += word.format(*results, word=f"${first + 8 * half}", row=row)
    return gl.constexpr(f"{{{text}}}"), gl.constexpr(",".join(["=&r"] * first + ["r"] * 32))


_TO_E4M3, _E4M3_OPERANDS = _program(_E4M3_PAIR, _E4M3_WORD, 2)
_TO_BF16, _BF16_OPERANDS = _program(_BF16_PAIR, _BF16_WORD, 4)

# Axes: group, warp and row; quarter; upper or lower row; weight.
_WEIGHTS = gl.constexpr(gl.BlockedLayout([1, 1, 2, 8], [8, 4, 1, 1], [4, 1, 1, 1], [3, 2, 1, 0]))


@gluon.jit
def fetch_piece(
    board: Board, first: gl.tensor, INDEX: gl.constexpr, GROUPS: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Each thread's own words and pair of residuals, of some groups of a panel.

    A step's pieces go through a consumer's panels, and then on to the next columns.
    """
    at = first + INDEX % SHAPE.share
    codes, residuals = board.codes.index(at), board.residuals.index(at)
    FIRST: gl.constexpr = INDEX // SHAPE.share * GROUPS
    WORDS: gl.constexpr = gl.SliceLayout(3, _WEIGHTS)
    words = codes.slice(FIRST * GROUP_WORDS, GROUPS * GROUP_WORDS)
    words = words.load(gl.BlockedLayout([2], [32], [4], [0])).reshape([32 * GROUPS, 4, 2])
    pairs = residuals.slice(FIRST * GROUP_RESIDUALS, GROUPS * GROUP_RESIDUALS)
    return (
        gl.convert_layout(words, WORDS, assert_trivial=True),
        pairs.load(gl.SliceLayout(1, gl.SliceLayout(2, WORDS))),
    )


@gluon.jit
def decode(fetched: gl.tuple, OPERAND: gl.constexpr) -> gl.tensor:
    """What `fetch_piece` gave, as a [64, 32 * groups] operand."""
    words, pairs = fetched
    GROUPS: gl.constexpr = words.shape[0] // 32
    RUN: gl.constexpr = OPERAND.k_width
    spread = gl.zeros([32 * GROUPS, 4, 2, 8], gl.int32, _WEIGHTS)
    inputs = (words[:, :, :, None] + spread, pairs.to(gl.int32)[:, None, None, None] + spread)
    if RUN == 4:
        weights = gl.inline_asm_elementwise(
            _TO_E4M3, _E4M3_OPERANDS, inputs, gl.float8e4nv, True, 16
        )
    else:
        weights = gl.inline_asm_elementwise(_TO_BF16, _BF16_OPERANDS, inputs, gl.bfloat16, True, 16)

    # To rows of (warp, half, row) and columns of (group, register, quarter, weight).
    weights = weights.reshape([GROUPS, 4, 8, 4, 2, 8 // RUN, RUN])
    weights = weights.permute([1, 4, 2, 0, 5, 3, 6]).reshape([64, 32 * GROUPS])
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)
