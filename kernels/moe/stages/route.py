"""Sort routes by expert, cut each expert's run into tiles, and quantise the tokens on the way.

A few routes are sorted in one launch, in which each token's program reads them all. More are cut
into shares, each counted with atomics by one program, and are placed by a second launch. The order
within an expert then varies from run to run, which no result depends on: each token is a column of
its own in the GEMMs.
"""

from bisect import bisect_left
from itertools import pairwise

import triton
import triton.language as tl

from dsv41_moe.kernels.moe.stages.dependent import await_earlier_launch, let_next_launch_start
from dsv41_moe.kernels.moe.stages.ids import ID_ARGUMENTS, local_experts
from dsv41_moe.kernels.moe.stages.quantize import quantize_block
from dsv41_moe.kernels.moe.stages.tiles import place
from dsv41_moe.kernels.moe.step import Step, ceil_div
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import ROUTE_SHARES, Geometry

_COMPARED_ROUTES = (256, 1024)
"""Sizes of the sort in one launch."""
_SHARES = tl.constexpr(ROUTE_SHARES)
_COUNTED_ROUTES = tl.constexpr(1024)
_PLACED_ROUTES = tl.constexpr(256)


@triton.jit
def _share_size(routes: tl.tensor) -> tl.tensor:
    """The routes that one program places are all of one share."""
    return tl.cdiv(routes, _SHARES * _PLACED_ROUTES) * _PLACED_ROUTES


@triton.jit
def _count_share(
    lookup: tl.tuple,
    total: tl.tensor,
    tables: tl.tuple,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
) -> None:
    """A share has counts of its own, which no launch has to clear beforehand."""
    route_experts, counts, ranks = tables
    counts += tl.program_id(0) * EXPERTS
    every = tl.arange(0, EXPERT_SPAN)
    tl.store(counts + every, 0, every < EXPERTS)
    tl.debug_barrier()
    first = tl.program_id(0) * _share_size(total)
    end = tl.minimum(first + _share_size(total), total)
    while first < end:
        routes = first + tl.arange(0, _COUNTED_ROUTES)
        experts, _ = local_experts(lookup, routes, routes < end, EXPERTS)
        rank = tl.atomic_add(counts + experts, 1, experts >= 0, sem="relaxed")
        tl.store(ranks + routes, rank, routes < end)
        tl.store(route_experts + routes, experts, routes < end)
        first += _COUNTED_ROUTES


@triton.jit(
    do_not_specialize=["rows", "map_size", "tile_bits"],
    do_not_specialize_on_alignment=["topk_ids", "expert_map"],
)
def _route(
    rows: tl.tensor,
    tokens: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    map_size: tl.tensor,
    tokens_fp8: tl.tensor,
    token_scales: tl.tensor,
    route_experts: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_routes: tl.tensor,
    tiles: tl.tensor,
    header: tl.tensor,
    progress: tl.tensor,
    tile_bits: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    COMPARED: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
) -> None:
    """The first programs take a token's routes or a share. Each of the rest quantises a token."""
    await_earlier_launch()
    let_next_launch_start()
    lookup = topk_ids, expert_map, map_size
    token = tl.program_id(0) - (rows if COMPARED else _SHARES)
    if token >= 0:
        if tokens_fp8 is not None:
            row = token + tl.arange(0, 1)
            quantize_block(tokens, tokens_fp8, token_scales, row, row >= 0, HIDDEN, HIDDEN_SPAN)
    elif COMPARED:
        routes = tl.program_id(0) * TOP_K + tl.arange(0, SLOTS)
        experts, _ = local_experts(lookup, routes, tl.arange(0, SLOTS) < TOP_K, EXPERTS)
        others = tl.arange(0, COMPARED)
        theirs, _bad = local_experts(lookup, others, others < rows * TOP_K, EXPERTS)
        tallies = tl.histogram(tl.maximum(theirs, 0), EXPERT_SPAN, theirs >= 0)
        ahead = (theirs[None, :] == experts[:, None]) & (others[None, :] < routes[:, None])
        rank = tl.sum(ahead.to(tl.int32), 1)
        place(routes, experts, rank, tallies, (sorted_routes, tiles, header, progress), tile_bits)
    else:
        _count_share(lookup, rows * TOP_K, (route_experts, counts, ranks), EXPERTS, EXPERT_SPAN)


@triton.jit(do_not_specialize=["rows", "tile_bits"])
def _place_routes(
    rows: tl.tensor,
    route_experts: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_routes: tl.tensor,
    tiles: tl.tensor,
    header: tl.tensor,
    progress: tl.tensor,
    tile_bits: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    let_next_launch_start()
    await_earlier_launch()
    routes = tl.program_id(0) * _PLACED_ROUTES + tl.arange(0, _PLACED_ROUTES)
    live = routes < rows * TOP_K
    experts = tl.load(route_experts + routes, live, -1)
    rank = tl.load(ranks + routes, live, 0)
    every = tl.arange(0, EXPERT_SPAN)
    own = tl.program_id(0) * _PLACED_ROUTES // _share_size(rows * TOP_K)
    tallies, earlier = tl.zeros_like(every), tl.zeros_like(every)
    for share in tl.static_range(_SHARES):
        counted = tl.load(counts + share * EXPERTS + every, every < EXPERTS, 0)
        tallies += counted
        earlier += tl.where(share < own, counted, 0)
    rank += tl.gather(earlier, tl.maximum(experts, 0), 0)
    place(routes, experts, rank, tallies, (sorted_routes, tiles, header, progress), tile_bits)


def sort_for(routes: int) -> int:
    """Which sort takes this many. Each has kernels of its own."""
    return bisect_left(_COMPARED_ROUTES, routes)


def sort_ranges(top_k: int, rows: int) -> list[range]:
    """The row counts up to `rows`, in runs that have one sort."""
    ends = sorted({0, rows, *(min(rows, size // top_k) for size in _COMPARED_ROUTES)})
    return [range(last + 1, end + 1) for last, end in pairwise(ends)]


def route_steps(geometry: Geometry, buffers: Buffers, tokens: int, sort: int) -> list[Step]:
    """Fill the routing tables."""
    compared, top_k = (*_COMPARED_ROUTES, 0)[sort], geometry.top_k
    fp8 = geometry.precision == "fp8"
    common = (
        buffers.route_experts,
        buffers.counts,
        buffers.ranks,
        buffers.sorted_routes,
        buffers.tiles,
        buffers.header,
        buffers.progress,
        tokens.bit_length() - 1,
        geometry.experts,
        max(32, triton.next_power_of_2(geometry.experts)),
        top_k,
    )
    first = Step(
        _route,
        lambda rows: (rows if compared else ROUTE_SHARES) + fp8 * rows,
        (
            "rows",
            "tokens",
            *ID_ARGUMENTS,
            *((buffers.tokens_fp8, buffers.token_scales) if fp8 else (None, None)),
            *common,
            triton.next_power_of_2(top_k),
            compared,
            geometry.hidden,
            triton.next_power_of_2(geometry.hidden),
        ),
        {"num_warps": 8 if compared or geometry.hidden > 8192 else 4},
    )
    if compared:
        return [first]
    placed = _PLACED_ROUTES.value
    return [
        first,
        Step(_place_routes, lambda rows: ceil_div(rows * top_k, placed), ("rows", *common), {}),
    ]
