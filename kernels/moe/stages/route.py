"""Sort routes by expert, cut each expert's run into tiles, and quantise the tokens on the way.

A few routes are sorted in one launch, in which each token's program reads them all. More are
counted with atomics, and placed by a second launch. The order within an expert then varies from run
to run, which no result depends on: each token is a column of its own in the GEMMs.
"""

from bisect import bisect_left
from itertools import pairwise

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsv41_moe.kernels.moe.stages.ids import ID_ARGUMENTS, local_experts
from dsv41_moe.kernels.moe.stages.quantize import quantize_block
from dsv41_moe.kernels.moe.stages.tiles import place
from dsv41_moe.kernels.moe.step import Step, ceil_div
from dsv41_moe.kernels.moe.workspace import Buffers
from dsv41_moe.kernels.plans import Geometry

_COMPARED_ROUTES = (256, 1024)
"""Sizes of the sort in one launch."""
_PLACED_ROUTES = 256


@triton.jit
def _clear_counts(counts: tl.tensor, EXPERTS: tl.constexpr, EXPERT_SPAN: tl.constexpr) -> None:
    gdc_launch_dependents()
    gdc_wait()
    every = tl.arange(0, EXPERT_SPAN)
    tl.store(counts + every, 0, every < EXPERTS)


@triton.jit(
    do_not_specialize=["rows", "map_size", "tile_bits"],
    do_not_specialize_on_alignment=["topk_ids", "expert_map"],
)
def _route_token(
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
    ledger: tl.tensor,
    tile_bits: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    COMPARED: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
) -> None:
    """Programs (token, 0) route a token, and programs (token, 1) quantise it."""
    gdc_wait()
    gdc_launch_dependents()
    token = tl.program_id(0)
    if tl.program_id(1) == 0:
        routes = token * TOP_K + tl.arange(0, SLOTS)
        live = tl.arange(0, SLOTS) < TOP_K
        experts, _ = local_experts((topk_ids, expert_map, map_size), routes, live, EXPERTS)
        if COMPARED:
            others = tl.arange(0, COMPARED)
            present = others < rows * TOP_K
            theirs, _bad = local_experts((topk_ids, expert_map, map_size), others, present, EXPERTS)
            tallies = tl.histogram(tl.maximum(theirs, 0), EXPERT_SPAN, theirs >= 0)
            ahead = (theirs[None, :] == experts[:, None]) & (others[None, :] < routes[:, None])
            rank = tl.sum(ahead.to(tl.int32), 1)
            place(routes, experts, rank, tallies, (sorted_routes, tiles, ledger), tile_bits)
        else:
            rank = tl.atomic_add(counts + experts, 1, experts >= 0, sem="relaxed")
            tl.store(ranks + routes, rank, live)
            tl.store(route_experts + routes, experts, live)
    elif tokens_fp8 is not None:
        row = token + tl.arange(0, 1)
        quantize_block(tokens, tokens_fp8, token_scales, row, row >= 0, HIDDEN, HIDDEN_SPAN)


@triton.jit(do_not_specialize=["rows", "tile_bits"])
def _place_routes(
    rows: tl.tensor,
    route_experts: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_routes: tl.tensor,
    tiles: tl.tensor,
    ledger: tl.tensor,
    tile_bits: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTES: tl.constexpr,
) -> None:
    gdc_launch_dependents()
    gdc_wait()
    routes = tl.program_id(0) * ROUTES + tl.arange(0, ROUTES)
    live = routes < rows * TOP_K
    experts = tl.load(route_experts + routes, live, -1)
    rank = tl.load(ranks + routes, live, 0)
    every = tl.arange(0, EXPERT_SPAN)
    tallies = tl.load(counts + every, every < EXPERTS, 0)
    place(routes, experts, rank, tallies, (sorted_routes, tiles, ledger), tile_bits)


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
    experts = geometry.experts, max(32, triton.next_power_of_2(geometry.experts))
    common = (
        buffers.route_experts,
        buffers.counts,
        buffers.ranks,
        buffers.sorted_routes,
        buffers.tiles,
        buffers.ledger,
        tokens.bit_length() - 1,
        *experts,
        top_k,
    )
    by_token = Step(
        _route_token,
        lambda rows: (rows, 2 if fp8 else 1),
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
        return [by_token]
    return [
        Step(_clear_counts, lambda _: (1, 1), (buffers.counts, *experts), {}),
        by_token,
        Step(
            _place_routes,
            lambda rows: (ceil_div(rows * top_k, _PLACED_ROUTES), 1),
            ("rows", *common, _PLACED_ROUTES),
            {},
        ),
    ]
