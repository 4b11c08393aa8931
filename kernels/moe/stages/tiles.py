"""The table of tiles, which routing writes and the GEMMs read.

A tile is a run of positions that have one expert. The table has no gaps.
"""

import triton
import triton.language as tl

# The table's header: its length, the jobs that each GEMM has drawn, and the count of positions.
TILES, FIRST_DRAWN, SECOND_DRAWN, POSITIONS = map(tl.constexpr, range(4))


@triton.jit
def tile_entry(size: tl.tensor, expert: tl.tensor, first: tl.tensor) -> tl.tensor:
    """A tile in one word, so that its reader waits for one load."""
    return first.to(tl.int64) << 32 | (expert << 16 | size).to(tl.int64)


@triton.jit
def read_tile(entry: tl.tensor) -> tl.tuple:
    """The size, expert and first position of a tile."""
    return entry.to(tl.int32) & 0xFFFF, entry.to(tl.int32) >> 16, (entry >> 32).to(tl.int32)


@triton.jit
def place(
    routes: tl.tensor,
    experts: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    tables: tl.tuple,
    tile_bits: tl.tensor,
) -> None:
    """Enter some routes, given each one's rank within its expert and every expert's count.

    A tile holds up to `2**tile_bits` of them.
    """
    sorted_routes, tiles, header, progress = tables
    served = experts >= 0
    experts = tl.maximum(experts, 0)
    tile_tokens = 1 << tile_bits
    tile_counts = counts + tile_tokens - 1 >> tile_bits
    # Two running sums in one scan.
    both = tile_counts.to(tl.int64) << 32 | counts
    ends = tl.cumsum(both)
    starts = tl.gather(ends - both, experts, 0)
    positions = starts.to(tl.int32) + ranks
    tl.store(sorted_routes + positions, routes, served)
    tl.store(progress + positions, 0, served)
    sizes = tl.minimum(tl.gather(counts, experts, 0) - ranks, tile_tokens)
    tl.store(
        tiles + (starts >> 32) + (ranks >> tile_bits),
        tile_entry(sizes, experts, positions),
        served & (ranks & tile_tokens - 1 == 0),
    )
    if tl.program_id(0) == 0:  # the last of the running sums are the totals
        from_end = counts.shape[0] - 1 - tl.arange(0, counts.shape[0])
        cleared = tl.where(from_end == TILES, ends >> 32, 0)
        tl.store(header + from_end, cleared, from_end < POSITIONS)
        tl.store(header + POSITIONS + from_end, ends.to(tl.int32), from_end == 0)
