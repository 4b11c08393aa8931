"""What a backend is handed, a packed layer and a chunk of checked inputs, and what it computes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dsv41_moe.kernels.faults import BAD_EXPERT_ID, fault_word
from dsv41_moe.kernels.moe.activation import Activation
from dsv41_moe.kernels.moe.keys import LayerKey
from dsv41_moe.kernels.moe.layout import Projection
from dsv41_moe.kernels.plans import Family, Geometry


@dataclass(frozen=True)
class PackedLayer:
    geometry: Geometry
    activation: Activation
    gate_up: Projection
    down: Projection
    family: Family = "hopper"
    """Of the kernels that run it, unless the reference does."""

    def key(self, expert_map: torch.Tensor | None) -> LayerKey:
        tensors = self.gate_up.bias, self.down.bias, expert_map
        gate_up, down, mapped = ("" if each is None else str(each.dtype) for each in tensors)
        return LayerKey(
            self.geometry, gate_up, down, mapped, tuple(self.activation.betas), self.family
        )


class Batch(NamedTuple):
    """Contiguous tensors of at least one row; `tokens` and `out` are 16-byte aligned."""

    tokens: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    expert_map: torch.Tensor | None
    out: torch.Tensor
    fault: torch.Tensor
    counters: torch.Tensor
    tag: int = 0
    calls: int = 1
    """What it adds to the count of calls: a call's later chunks add nothing."""

    @property
    def rows(self) -> int:
        return self.tokens.shape[0]

    @property
    def map_size(self) -> int:
        return 0 if self.expert_map is None else self.expert_map.shape[0]

    @property
    def bad_id_word(self) -> int:
        return fault_word(self.tag, BAD_EXPERT_ID)

    def chunk(self, start: int, rows: int) -> "Batch":
        if start == 0 and rows >= self.rows:
            return self
        at = slice(start, start + rows)
        return self._replace(
            tokens=self.tokens[at],
            topk_ids=self.topk_ids[at],
            topk_weights=self.topk_weights[at],
            out=self.out[at],
            calls=0 if start else self.calls,
        )


class Stages(NamedTuple):
    """What each stage of a call leaves, with tokens first. A route with no expert has zeros."""

    route: torch.Tensor
    """[M, top_k]: each route's expert on this device, or -1."""
    quantise: torch.Tensor
    """[M, K]: the tokens, as the first GEMM multiplies them."""
    first_gemm: torch.Tensor
    """[M, top_k, N], after the activation."""
    requantise: torch.Tensor
    second_gemm: torch.Tensor
    """[M, top_k, K], before the routing weights."""
    sum: torch.Tensor
