"""From a panel's sums to bf16 rows of the target."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import PropagateNan

from dsv41_moe.kernels.moe.pipeline.board import Board, Job, Outputs

_KEEP_NAN = gl.constexpr(PropagateNan.ALL)
_LOG2_E = gl.constexpr(1.4426950408889634)
# 1 / (1 + 2**x), to a few units in the last place of a float32.
_LOGISTIC = gl.constexpr("""{
    ex2.approx.ftz.f32 $0, $1;
    add.f32 $0, $0, 1.0;
    rcp.approx.ftz.f32 $0, $0;
}""")
# To 2**-11 at worst, which is a quarter of the rounding to bf16 that follows.
_TANH = gl.constexpr("tanh.approx.f32 $0, $1;")


@gluon.jit
def _soft_cap(values: gl.tensor, beta: gl.tensor) -> gl.tensor:
    if beta is not None:
        values *= 1 / beta
        values = beta * gl.inline_asm_elementwise(_TANH, "=f,f", [values], gl.float32, True, 1)
    return values


@gluon.jit
def _activate(outputs: gl.tensor, activation: gl.tuple) -> gl.tensor:
    """Halve [64, tokens] outputs whose rows are eight gates, their eight ups, and so on."""
    limit, alpha, up_offset = activation[:3]
    TOKENS: gl.constexpr = outputs.shape[1]
    pairs = outputs.reshape([4, 2, 8, TOKENS]).permute([0, 2, 3, 1])
    gate, up = gl.split(pairs.reshape([32, TOKENS, 2]))
    gate = gl.minimum(gate, limit, _KEEP_NAN)
    up = gl.maximum(gl.minimum(up, limit, _KEEP_NAN), -limit, _KEEP_NAN)
    power = -_LOG2_E * alpha * gate
    sigmoid = gl.inline_asm_elementwise(_LOGISTIC, "=f,f", [power], gl.float32, True, 1)
    return _soft_cap(gate, activation[3]) * sigmoid * (_soft_cap(up, activation[4]) + up_offset)


@gluon.jit
def finish_panel(
    total: gl.tensor,
    board: Board,
    notes: gl.tensor,
    outputs: Outputs,
    job: Job,
    panel: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """The gated form writes by position, and the other by route."""
    target, activation, _ = outputs
    size, block, first = job
    TOKENS: gl.constexpr = total.shape[1]
    WRITTEN: gl.constexpr = 32 if SHAPE.gated else 64
    BY_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, total.type.layout)
    STORE: gl.constexpr = gl.BlockedLayout([8, 1], [WRITTEN // 8, 256 // WRITTEN], [1, 4], [0, 1])

    # Both factors are powers of two, so fusing the bias into either changes no bit.
    at = notes * SHAPE.panels + panel
    exponents = board.exponents.index(at).load(BY_ROW).to(gl.int32)
    total *= (exponents << 23).to(gl.float32, bitcast=True)[:, None]
    if SHAPE.bits == 8:
        total *= board.scales.index(notes).slice(0, TOKENS).load(BY_TOKEN)[None, :]
    if SHAPE.biased:
        total += board.bias.index(at).load(BY_ROW).to(gl.float32)[:, None]
    results = _activate(total, activation) if SHAPE.gated else total
    results = gl.convert_layout(results.to(gl.bfloat16), STORE)

    members = gl.arange(0, TOKENS, gl.SliceLayout(0, STORE))
    if SHAPE.gated or not SHAPE.sorted:
        rows = first + members
    else:
        rows = board.routes.index(notes).slice(0, TOKENS).load(gl.SliceLayout(0, STORE))
    features = gl.arange(0, WRITTEN, gl.SliceLayout(1, STORE))[:, None]
    features += (block * SHAPE.panels + panel) * WRITTEN
    mask = (members < size)[None, :]
    if SHAPE.blocks * SHAPE.panels * WRITTEN > SHAPE.outputs:
        mask &= features < SHAPE.outputs
    # Partial sums stay in L2 while weights stream past, until the last stage reads them.
    KEEP: gl.constexpr = "" if SHAPE.gated else "evict_last"
    gl.store(target + rows[None, :] * SHAPE.outputs + features, results, mask, eviction_policy=KEEP)
