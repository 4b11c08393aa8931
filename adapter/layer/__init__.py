"""A layer's life, the same in every engine: claim, load, convert, plan, warm, audit, run."""

from dsv41_moe.adapter.layer.claim import LayerSpec, Obstacle, refusal
from dsv41_moe.adapter.layer.life import RELOADING, Layer, audit, cache_key
from dsv41_moe.adapter.layer.runtime import Runtime

__all__ = [
    "RELOADING",
    "Layer",
    "LayerSpec",
    "Obstacle",
    "Runtime",
    "audit",
    "cache_key",
    "refusal",
]
