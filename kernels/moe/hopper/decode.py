"""From packed words in shared memory to wgmma's register operand, with no data crossing threads.

`fragments.WORD_LAYOUTS` places the bits that the PTX here picks up.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

GROUP_WORDS = gl.constexpr(256)
"""int32 words of codes in one group of one panel."""
GROUP_RESIDUALS = gl.constexpr(64)
"""Residual bytes in one group of one panel: each four threads share two."""

# Both programs make eight weights at a time, so they are handed eight copies of the word and then
# eight of its residual.

# Magnitudes are the low three bits of each nibble, and index a table of eight E4M3 bytes, which is
# 0, 0.5, 1, 1.5 and 2, 3, 4, 6 times 2**-5 with the residual added to each exponent but zero's.
# The signs of weights 0 to 3 are bit 7 of each byte, and those of weights 4 to 7 are bit 3.
_TO_E4M3 = gl.constexpr("""{
    .reg .b32 small, large, index, looked_up, signs;
    mad.lo.u32 small, $10, 0x08080800, 0x14100800;
    mad.lo.u32 large, $10, 0x08080808, 0x24201c18;
    and.b32 index, $2, 0x77777777;
    mul.hi.u32 signs, index, 0x10000;
    prmt.b32 looked_up, small, large, index;
    prmt.b32 index, small, large, signs;
    shl.b32 signs, $2, 4;
    lop3.b32 $0, $2, 0x80808080, looked_up, 0xea;
    lop3.b32 $1, signs, 0x80808080, index, 0xea;
}""")

# An E2M1 code in bits 15, 8, 7 and 6 of a bf16 is its value times 2**-126, denormal included. The
# residual is the exponent field of the factor that scales it. Registers 0 to 2 are a shift and a
# mask away. Register 3 has its sign in bit 14, its exponent in 11 and 10, and its mantissa in 13.
_TO_BF16 = gl.constexpr("""{
    .reg .b32 factor, pair, part;
    mul.lo.u32 factor, $12, 0x00800080;
    and.b32 pair, $4, 0x81c081c0;
    mul.bf16x2 $0, pair, factor;
    shl.b32 pair, $4, 3;
    and.b32 pair, pair, 0x81c081c0;
    mul.bf16x2 $1, pair, factor;
    shl.b32 pair, $4, 6;
    and.b32 pair, pair, 0x81c081c0;
    mul.bf16x2 $2, pair, factor;
    shl.b32 pair, $4, 1;
    and.b32 pair, pair, 0x80008000;
    shr.b32 part, $4, 3;
    lop3.b32 pair, part, 0x01800180, pair, 0xea;
    shr.b32 part, $4, 7;
    lop3.b32 pair, part, 0x00400040, pair, 0xea;
    mul.bf16x2 $3, pair, factor;
}""")
_E4M3_OPERANDS = gl.constexpr("=&r," * 2 + ",".join("r" * 16))
_BF16_OPERANDS = gl.constexpr("=&r," * 4 + ",".join("r" * 16))


@gluon.constexpr_function
def _residual_layout(panels: int, groups: int, warpgroups: int) -> gl.DistributedLinearLayout:
    """Two adjacent bytes for each four lanes, and panels dealt out to warpgroups in turn."""
    by_panel = [[1 << bit, 0] for bit in range(panels.bit_length() - 1)]
    dealt = warpgroups.bit_length() - 1
    by_group = [[0, 64 << bit] for bit in range(groups.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], *by_group, *by_panel[dealt:]],
        lane_bases=[[0, 0], [0, 0], [0, 2], [0, 4], [0, 8]],
        warp_bases=[[0, 16], [0, 32], *by_panel[:dealt]],
        block_bases=[],
        shape=[panels, 64 * groups],
    )


@gluon.jit
def decode(
    codes: gl.shared_memory_descriptor,
    residuals: gl.shared_memory_descriptor,
    OPERAND: gl.constexpr,
) -> gl.tensor:
    """[panels, 256 * groups] words and their residuals as a [64 * panels, 32 * groups] operand."""
    PANELS: gl.constexpr = codes.shape[0]
    GROUPS: gl.constexpr = codes.shape[1] // GROUP_WORDS
    RUN: gl.constexpr = OPERAND.k_width
    WARPGROUPS: gl.constexpr = gl.num_warps() // 4
    STORED: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [WARPGROUPS, 4], [1, 0])
    # Axes: panel; group, warp and row; quarter; upper or lower row; weight.
    WEIGHTS: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 2, 8], [1, 8, 4, 1, 1], [WARPGROUPS, 4, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    WORDS: gl.constexpr = gl.SliceLayout(4, WEIGHTS)

    words = codes.load(STORED).reshape([PANELS, 32 * GROUPS, 4, 2])
    words = gl.convert_layout(words, WORDS, assert_trivial=True)
    residual = residuals.load(_residual_layout(PANELS, GROUPS, WARPGROUPS)).to(gl.int32)
    residual = residual.reshape([PANELS, 32 * GROUPS, 2])
    residual = gl.convert_layout(residual, gl.SliceLayout(2, WORDS), assert_trivial=True)
    residual = gl.expand_dims(residual, 2)

    spread = gl.zeros([PANELS, 32 * GROUPS, 4, 2, 8], gl.int32, WEIGHTS)
    inputs = (gl.expand_dims(words, 4) + spread, gl.expand_dims(residual, 4) + spread)
    if RUN == 4:
        weights = gl.inline_asm_elementwise(
            _TO_E4M3, _E4M3_OPERANDS, inputs, gl.float8e4nv, True, 8
        )
    else:
        weights = gl.inline_asm_elementwise(_TO_BF16, _BF16_OPERANDS, inputs, gl.bfloat16, True, 8)

    # To rows of (panel, warp, half, row) and columns of (group, register, quarter, weight).
    weights = weights.reshape([PANELS, GROUPS, 4, 8, 4, 2, 8 // RUN, RUN])
    weights = weights.permute([0, 2, 5, 3, 1, 6, 4, 7]).reshape([64 * PANELS, 32 * GROUPS])
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)
