"""A layer's life, the same in every engine: claim, load, convert, plan, warm, audit, run."""

from dsv41_moe.adapter.layer.claim import LayerSpec, refusal
from dsv41_moe.adapter.layer.handover import hand_over, on_every_rank
from dsv41_moe.adapter.layer.life import Layer, cache_key
from dsv41_moe.adapter.layer.obstacles import Obstacle
from dsv41_moe.adapter.layer.register import Register, audit, left
from dsv41_moe.adapter.layer.runtime import Runtime
from dsv41_moe.adapter.layer.shard import Shard

__all__ = [
    "Layer",
    "LayerSpec",
    "Obstacle",
    "Register",
    "Runtime",
    "Shard",
    "audit",
    "cache_key",
    "hand_over",
    "left",
    "on_every_rank",
    "refusal",
]
