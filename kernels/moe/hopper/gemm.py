"""The grouped GEMM: a thread block multiplies some rows of one expert by one tile of its tokens.

The gated form gathers tokens, applies the activation, and writes by position. The other form reads
by position and scatters by route.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import PropagateNan
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsv41_moe.kernels.moe.hopper import pipeline
from dsv41_moe.kernels.moe.hopper.decode import GROUP_RESIDUALS, GROUP_WORDS
from dsv41_moe.kernels.moe.hopper.shape import describe
from dsv41_moe.kernels.moe.stages.route import read_tile

_KEEP_NAN = gl.constexpr(PropagateNan.ALL)
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _activate(outputs: gl.tensor, activation: gl.tuple) -> gl.tensor:
    """Halve [rows, tokens] outputs whose rows are eight gates, their eight ups, and so on."""
    limit, alpha, up_offset = activation
    ROWS: gl.constexpr = outputs.shape[0]
    TOKENS: gl.constexpr = outputs.shape[1]
    pairs = outputs.reshape([ROWS // 16, 2, 8, TOKENS]).permute([0, 2, 3, 1])
    gate, up = gl.split(pairs.reshape([ROWS // 2, TOKENS, 2]))
    gate = gl.minimum(gate, limit, _KEEP_NAN)
    up = gl.maximum(gl.minimum(up, limit, _KEEP_NAN), -limit, _KEEP_NAN)
    return gate / (1 + gl.exp(-alpha * gate)) * (up + up_offset)


@gluon.jit
def _source_rows(
    sorted_routes: gl.tensor, tile: gl.tuple, columns: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """The input row of each of a tile's columns, and which columns are in use."""
    size, _, first, _ = tile
    live = columns < size
    rows = first + columns
    if SHAPE.gated:
        rows = gl.load(sorted_routes + rows, live, 0) // SHAPE.top_k
    return rows, live


@gluon.jit
def _stash(pointers: gl.tensor, live: gl.tensor) -> gl.shared_memory_descriptor:
    """Start copying one value a token, which the epilogue then gets with no wait."""
    stash = gl.allocate_shared_memory(pointers.dtype.element_ty, pointers.shape, _FLAT)
    pipeline.async_load(stash, pointers, live)
    return stash


@gluon.jit
def _run_tile(
    tile: gl.tuple,
    tensors: gl.tuple,
    source_scales: gl.tensor,
    bias: gl.tensor,
    activation: gl.tuple,
    SHAPE: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:
    size, expert, first, block = tile
    source, target, code_words, residual_bytes, exponents, sorted_routes = tensors
    WARPS: gl.constexpr = gl.num_warps()
    BITS: gl.constexpr = source.dtype.element_ty.primitive_bitwidth
    ROWS: gl.constexpr = 64 * SHAPE.panels
    ALL_ROWS: gl.constexpr = 64 * SHAPE.all_panels
    WRITTEN: gl.constexpr = ROWS // 2 if SHAPE.gated else ROWS
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TOKENS, 256 // BITS])
    COPY: gl.constexpr = gl.SliceLayout(1, pipeline.copy_layout(32 * SHAPE.groups, BITS, WARPS))
    STASH: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    STORE: gl.constexpr = gl.BlockedLayout(
        [8, 1], [WRITTEN // 8, 256 // WRITTEN], [1, WARPS], [0, 1]
    )

    # Weights do not depend on the kernel before this one, so their copies start first.
    rows, live = _source_rows(sorted_routes, tile, gl.arange(0, TOKENS, COPY), SHAPE)
    stash_rows, stash_live = _source_rows(sorted_routes, tile, gl.arange(0, TOKENS, STASH), SHAPE)
    codes = pipeline.weight_stream(code_words, expert, block, GROUP_WORDS, SHAPE)
    residuals = pipeline.weight_stream(residual_bytes, expert, block, GROUP_RESIDUALS, SHAPE)
    pipeline.prime(codes, None, SHAPE, False)
    pipeline.prime(residuals, None, SHAPE, False)
    weight_rows = block * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, TOTAL))
    weight_rows = expert * ALL_ROWS + gl.minimum(weight_rows, ALL_ROWS - 1)
    row_exponents = gl.load(exponents + weight_rows)
    if bias is not None:
        row_bias = gl.load(bias + weight_rows)

    if not SHAPE.gated:
        routes = _stash(sorted_routes + stash_rows, stash_live)
        gdc_wait()
    if source_scales is not None:
        token_scales = _stash(source_scales + stash_rows, stash_live)
    tokens = pipeline.token_stream(source + rows[:, None] * SHAPE.inputs, SHAPE)
    pipeline.prime(tokens, live[:, None], SHAPE, True)
    total = gl.zeros([ROWS, TOKENS], gl.float32, TOTAL)
    total = pipeline.multiply(total, (codes, residuals, tokens), live[:, None], SHAPE)

    # Both factors are powers of two, so fusing the bias into either changes no bit.
    total *= (row_exponents.to(gl.int32) << 23).to(gl.float32, bitcast=True)[:, None]
    if source_scales is not None:
        total *= token_scales.load(gl.SliceLayout(0, TOTAL))[None, :]
    if bias is not None:
        total += row_bias.to(gl.float32)[:, None]
    columns = gl.arange(0, TOKENS, gl.SliceLayout(0, STORE))
    if SHAPE.gated:
        results = _activate(total, activation)
        target_rows = first + columns
    else:
        results = total
        target_rows = routes.load(gl.SliceLayout(0, STORE))
    features = block * WRITTEN + gl.arange(0, WRITTEN, gl.SliceLayout(1, STORE))
    gl.store(
        target + target_rows[None, :] * SHAPE.outputs + features[:, None],
        gl.convert_layout(results.to(gl.bfloat16), STORE),
        (columns < size)[None, :] & (features < SHAPE.outputs)[:, None],
    )


@gluon.jit
def _run_narrowest(
    tile: gl.tuple,
    tensors: gl.tuple,
    source_scales: gl.tensor,
    bias: gl.tensor,
    activation: gl.tuple,
    SHAPE: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:
    """Halve the tile's width, down to 16 tokens, for as long as its tokens still fit."""
    if TOKENS > 16 and tile[0] <= TOKENS // 2:
        _run_narrowest(tile, tensors, source_scales, bias, activation, SHAPE, TOKENS // 2)
    else:
        _run_tile(tile, tensors, source_scales, bias, activation, SHAPE, TOKENS)


@gluon.jit
def grouped_gemm(
    source: gl.tensor,
    source_scales: gl.tensor,
    target: gl.tensor,
    codes: gl.tensor,
    residuals: gl.tensor,
    exponents: gl.tensor,
    bias: gl.tensor,
    sorted_routes: gl.tensor,
    tiles: gl.tensor,
    limit: gl.tensor,
    alpha: gl.tensor,
    up_offset: gl.tensor,
    GATED: gl.constexpr,
    TOP_K: gl.constexpr,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    STAGES: gl.constexpr,
    TOKENS: gl.constexpr,
) -> None:
    """For each entry of the tile table, one program for every ROWS weight rows."""
    SHAPE: gl.constexpr = describe(GATED, TOP_K, INPUTS, OUTPUTS, ROWS, DEPTH, STAGES)
    BLOCKS: gl.constexpr = (SHAPE.all_panels + SHAPE.panels - 1) // SHAPE.panels
    if GATED:
        gdc_wait()
    gdc_launch_dependents()
    entry = gl.load(tiles + gl.program_id(0) // BLOCKS, cache_modifier=".cg")
    size, expert, first = read_tile(entry)
    if size > 0:
        tile = (size, expert, first, gl.program_id(0) % BLOCKS)
        code_words = codes.to(gl.pointer_type(gl.int32))
        tensors = (source, target, code_words, residuals, exponents, sorted_routes)
        _run_narrowest(tile, tensors, source_scales, bias, (limit, alpha, up_offset), SHAPE, TOKENS)
    elif gl.program_id(0) == 0:
        gdc_wait()  # even with no tile, this kernel must not end before the one before it
