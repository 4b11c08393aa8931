"""From the ids that a caller gives to this device's experts."""

import triton
import triton.language as tl

ID_ARGUMENTS = ("topk_ids", "expert_map", "map_size")
"""Of a `Batch`."""


@triton.jit
def local_experts(
    lookup: tl.tuple, routes: tl.tensor, live: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tuple:
    """Each route's expert on this device or -1, and whether its id named no expert."""
    ids = tl.load(lookup[0] + routes, live, -1)
    bad = ids < -1
    if lookup[1] is not None:
        bad |= ids >= lookup[2]
        ids = tl.load(lookup[1] + ids, (ids >= 0) & ~bad, -1)
    bad |= (ids < -1) | (ids >= EXPERTS)
    return tl.where(bad, -1, ids).to(tl.int32), bad
