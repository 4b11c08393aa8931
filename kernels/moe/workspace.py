"""The scratch and the fault word that the layers of one stream share."""

from dataclasses import dataclass

import torch

from dsv41_moe.kernels.plans import Geometry, chunk_rows, scratch_bytes, scratch_regions

DEFAULT_LIMIT = 1 << 30


@dataclass(frozen=True, eq=False)
class Buffers:
    """Flat views of the scratch. A route is a token's slot: `token * top_k + slot`.

    A call writes whatever it reads, so nothing here has to survive between calls.
    """

    rows: int
    """The most tokens that these views hold."""
    counts: torch.Tensor
    """Routes to each expert, in each share of the routes."""
    route_experts: torch.Tensor
    """Each route's local expert, or -1."""
    ranks: torch.Tensor
    """Each route's place among those of its expert and share."""
    sorted_routes: torch.Tensor
    """Routes, grouped by expert. An index into this is a position."""
    tiles: torch.Tensor
    """Runs of positions that are multiplied together."""
    header: torch.Tensor
    """Four counts, which `stages.tiles` names."""
    progress: torch.Tensor
    """A word for each position, which `stages.progress` describes."""
    tokens_fp8: torch.Tensor
    token_scales: torch.Tensor
    activated: torch.Tensor
    """The first GEMM's output, by position."""
    activated_fp8: torch.Tensor
    activated_scales: torch.Tensor
    partials: torch.Tensor
    """The second GEMM's output, by route, before its routing weight."""


_DTYPES = {
    "tiles": torch.int64,
    "tokens_fp8": torch.float8_e4m3fn,
    "token_scales": torch.float32,
    "activated": torch.bfloat16,
    "activated_fp8": torch.float8_e4m3fn,
    "activated_scales": torch.float32,
    "partials": torch.bfloat16,
}


class Workspace:
    """Serves any number of layers, whose calls must not overlap in time.

    The scratch grows on demand up to `limit` bytes; a call that needs more runs in chunks.
    `fault` keeps the first fault. An owner may put a word of page-locked host memory in its place.
    """

    def __init__(self, device: torch.device | str = "cuda", limit: int = DEFAULT_LIMIT) -> None:
        self.limit = limit
        with torch.inference_mode(False):  # so that calls in either mode may write to it
            self.fault = torch.zeros(1, dtype=torch.int32, device=device)
        self.device = self.fault.device
        self.scratch = torch.empty(0, dtype=torch.uint8, device=device)
        self._views: dict[Geometry, Buffers] = {}
        self._captured: dict[int, torch.Tensor] = {}

    def reserve(self, geometry: Geometry, rows: int) -> Buffers:
        """Buffers for at least `rows` tokens, or for as many as the limit allows."""
        buffers = self._views.get(geometry)
        if buffers is None or buffers.rows < rows:
            rows = min(rows, chunk_rows(geometry, self.limit))
        if buffers is None or buffers.rows < rows:
            self._grow(scratch_bytes(geometry, rows))
            buffers = self._views[geometry] = self._carve(geometry)
        if self.scratch.is_cuda and torch.cuda.is_current_stream_capturing():
            # A graph replays addresses, so they must outlive the scratch's growth.
            self._captured[self.scratch.data_ptr()] = self.scratch
        return buffers

    def _grow(self, size: int) -> None:
        if size <= len(self.scratch):
            return
        if self.scratch.data_ptr() in self._captured:  # doubling bounds what graphs keep alive
            size = max(size, min(2 * len(self.scratch), self.limit))
        self._views.clear()
        with torch.inference_mode(False):
            self.scratch = self.scratch.new_empty(size)

    def _carve(self, geometry: Geometry) -> Buffers:
        rows = chunk_rows(geometry, len(self.scratch))
        views = {
            name: self.scratch[region].view(_DTYPES.get(name, torch.int32))
            for name, region in scratch_regions(geometry, rows).items()
        }
        return Buffers(rows, **views)
