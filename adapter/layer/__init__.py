"""A layer's life, the same in every engine: claim, load, convert, warm, audit, run."""

from dsv41_moe.adapter.layer.claim import LayerSpec, Obstacle, refusal
from dsv41_moe.adapter.layer.life import RELOADING, Layer, Runtime, audit

__all__ = ["RELOADING", "Layer", "LayerSpec", "Obstacle", "Runtime", "audit", "refusal"]
