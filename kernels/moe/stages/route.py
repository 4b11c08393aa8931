"""Sort routes by expert, cut each expert's run into tiles, and quantise the tokens on the way.

A few routes are sorted in one launch, by comparing each with all the others. More are counted with
atomics, and placed by a second launch. The order within an expert then varies from run to run,
which no result depends on: each token is a column of its own in the GEMMs.
"""

from itertools import pairwise

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dsv41_moe.kernels import plans
from dsv41_moe.kernels.faults import BAD_EXPERT_ID, fault_word
from dsv41_moe.kernels.moe import workspace
from dsv41_moe.kernels.moe.call import Batch
from dsv41_moe.kernels.moe.stages.quantize import quantize_block
from dsv41_moe.kernels.moe.submit import Submit, launch_now

_COMPARED_ROUTES = (32, 256)
"""Sizes of the comparing sort. Its tallies have ten bits each."""
_PLACED_ROUTES = 256


@triton.jit
def _local_experts(
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    map_size: tl.tensor,
    routes: tl.tensor,
    live: tl.tensor,
    EXPERTS: tl.constexpr,
) -> tl.tuple:
    """Each route's expert on this device or -1, and whether its id named no expert."""
    ids = tl.load(topk_ids + routes, live, -1)
    bad = ids < -1
    if expert_map is not None:
        bad |= ids >= map_size
        ids = tl.load(expert_map + ids, (ids >= 0) & ~bad, -1)
    bad |= (ids < -1) | (ids >= EXPERTS)
    return tl.where(bad, -1, ids).to(tl.int32), bad


@triton.jit
def _tile_entry(size: tl.tensor, expert: tl.tensor, first: tl.tensor) -> tl.tensor:
    """A tile in one word, so that a GEMM block waits for one load. Zero is no tile."""
    return first.to(tl.int64) << 32 | (expert << 16 | size).to(tl.int64)


@triton.jit
def read_tile(entry: tl.tensor) -> tl.tuple:
    """The size, expert and first position of a tile."""
    return entry.to(tl.int32) & 0xFFFF, entry.to(tl.int32) >> 16, (entry >> 32).to(tl.int32)


@triton.jit
def _clear_counts(counts: tl.tensor, EXPERTS: tl.constexpr, EXPERT_SPAN: tl.constexpr) -> None:
    gdc_launch_dependents()
    gdc_wait()
    every = tl.arange(0, EXPERT_SPAN)
    tl.store(counts + every, 0, every < EXPERTS)


@triton.jit(
    do_not_specialize=["bad_id_word", "map_size", "route_count", "tile_tokens"],
    do_not_specialize_on_alignment=["topk_ids", "expert_map"],
)
def _route_token(
    tokens: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    fault: tl.tensor,
    tokens_fp8: tl.tensor,
    token_scales: tl.tensor,
    route_experts: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_routes: tl.tensor,
    tiles: tl.tensor,
    bad_id_word: tl.tensor,
    map_size: tl.tensor,
    route_count: tl.tensor,
    tile_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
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
        experts, bad = _local_experts(topk_ids, expert_map, map_size, routes, live, EXPERTS)
        if COMPARED:
            others = tl.arange(0, COMPARED)[None, :]
            present = others < route_count
            theirs, _ = _local_experts(topk_ids, expert_map, map_size, others, present, EXPERTS)
            before = present & (theirs < experts[:, None])
            alike = present & (theirs == experts[:, None])
            ahead = alike & (others < routes[:, None])
            # Three tallies in one reduction.
            tallies = tl.sum(before * 0x100000 + alike * 0x400 + ahead * 1, 1)
            count, rank = tallies >> 10 & 0x3FF, tallies & 0x3FF
            positions = (tallies >> 20) + rank
            tl.store(sorted_routes + positions, routes, live)
            # Every position has an entry in the table, empty unless a tile begins there.
            begins = (experts >= 0) & (rank & tile_tokens - 1 == 0)
            entries = _tile_entry(tl.minimum(count - rank, tile_tokens), experts, positions)
            tl.store(tiles + positions, tl.where(begins, entries, 0), live)
        else:
            rank = tl.atomic_add(counts + experts, 1, experts >= 0, sem="relaxed")
            tl.store(ranks + routes, rank, live)
        tl.store(route_experts + routes, experts, live)
        # The word may be across the bus, so only a fault touches it.
        word = fault + tl.zeros_like(routes)
        tl.store(word, bad_id_word, tl.load(word, bad, 1, volatile=True) == 0)
    elif tokens_fp8 is not None:
        row = token + tl.arange(0, 1)
        quantize_block(tokens, tokens_fp8, token_scales, row, row >= 0, HIDDEN, HIDDEN_SPAN)


@triton.jit(do_not_specialize=["route_count", "tile_tokens"])
def _place_routes(
    route_experts: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    sorted_routes: tl.tensor,
    tiles: tl.tensor,
    route_count: tl.tensor,
    tile_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    ROUTES: tl.constexpr,
) -> None:
    gdc_wait()
    gdc_launch_dependents()
    routes = tl.program_id(0) * ROUTES + tl.arange(0, ROUTES)
    live = routes < route_count
    experts = tl.load(route_experts + routes, live, -1)
    rank = tl.load(ranks + routes, live, 0)
    served = experts >= 0
    experts = tl.maximum(experts, 0)

    every = tl.arange(0, EXPERT_SPAN)
    route_counts = tl.load(counts + every, every < EXPERTS, 0)
    tile_counts = tl.cdiv(route_counts, tile_tokens)
    positions = tl.gather(tl.cumsum(route_counts) - route_counts, experts, 0) + rank
    indices = tl.gather(tl.cumsum(tile_counts) - tile_counts, experts, 0) + rank // tile_tokens
    sizes = tl.minimum(tl.gather(route_counts, experts, 0) - rank, tile_tokens)

    tl.store(sorted_routes + positions, routes, served)
    begins = served & (rank & tile_tokens - 1 == 0)
    tl.store(tiles + indices, _tile_entry(sizes, experts, positions), begins)
    tl.store(tiles + routes, 0, live & (routes >= tl.sum(tile_counts)))


def sort_ranges(top_k: int, rows: int) -> list[range]:
    """The row counts up to `rows`, in runs that routing sorts with the same kernels."""
    ends = sorted({0, rows, *(min(rows, size // top_k) for size in _COMPARED_ROUTES)})
    return [range(last + 1, end + 1) for last, end in pairwise(ends)]


def route(
    geometry: plans.Geometry,
    batch: Batch,
    buffers: workspace.Buffers,
    tile_tokens: int,
    submit: Submit = launch_now,
) -> int:
    """Fill the routing tables, and return how many entries of the tile table to run."""
    rows = len(batch.tokens)
    routes = rows * geometry.top_k
    compared = next((size for size in _COMPARED_ROUTES if routes <= size), 0)
    fp8 = geometry.precision == "fp8"
    expert_span = triton.next_power_of_2(geometry.experts)
    tables = (
        buffers.route_experts,
        buffers.counts,
        buffers.ranks,
        buffers.sorted_routes,
        buffers.tiles,
    )
    if not compared:
        submit(_clear_counts, (1,), buffers.counts, geometry.experts, expert_span)
    submit(
        _route_token,
        (rows, 2 if fp8 else 1),
        batch.tokens,
        batch.topk_ids,
        batch.expert_map,
        batch.fault,
        buffers.tokens_fp8 if fp8 else None,
        buffers.token_scales if fp8 else None,
        *tables,
        fault_word(batch.tag, BAD_EXPERT_ID),
        0 if batch.expert_map is None else len(batch.expert_map),
        routes,
        tile_tokens,
        geometry.experts,
        geometry.top_k,
        triton.next_power_of_2(geometry.top_k),
        compared,
        geometry.hidden,
        triton.next_power_of_2(geometry.hidden),
        num_warps=8 if compared or geometry.hidden > 8192 else 4,
    )
    if compared:
        return routes
    submit(
        _place_routes,
        (triton.cdiv(routes, _PLACED_ROUTES),),
        *tables,
        routes,
        tile_tokens,
        geometry.experts,
        expert_span,
        _PLACED_ROUTES,
    )
    return min(routes, geometry.experts + routes // tile_tokens)
