"""From an engine's limits to capacities, a chunk, graph coverage and plans. Pure functions."""

from dsv41_moe.adapter.planning.capacities import LADDER, even_chunk, fit
from dsv41_moe.adapter.planning.graphs import Decode, Gather, Limits, cover, ungraphed_batches
from dsv41_moe.adapter.planning.layer import LayerPlan, plan_layer

__all__ = [
    "LADDER",
    "Decode",
    "Gather",
    "LayerPlan",
    "Limits",
    "cover",
    "even_chunk",
    "fit",
    "plan_layer",
    "ungraphed_batches",
]
