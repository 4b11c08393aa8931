"""What a server would prepare for a model. It needs no engine, GPU or torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from dsv41_moe.adapter.planning import LayerPlan, Limits, plan_layer
from dsv41_moe.adapter.preflight.model import ExpertLayers, read_model
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.plans import Geometry

Role = Literal["target", "draft"]


@dataclass(frozen=True)
class Deployment:
    model: str
    ranks: int
    expert_parallel: bool
    spec_tokens: int
    limits: Callable[[int, int], Limits]
    """The engine's, given a request's rows in the target, and in the draft or 0 for the target."""


class Planned(LayerPlan, frozen=True):
    role: Role


class PlanResult(msgspec.Struct, frozen=True):
    ok: bool
    geometries: list[Planned]
    scratch_bytes: int
    """Of one device: its layers share the largest."""


def run_plan(deployment: Deployment, settings: Settings) -> PlanResult:
    model, spec_tokens = read_model(deployment.model), deployment.spec_tokens
    parts: list[tuple[Role, ExpertLayers, int]] = [("target", model.target, 0)]
    if spec_tokens and model.draft:
        parts.append(("draft", model.draft, spec_tokens))
    geometries = []
    for role, layers, block in parts:
        limits = deployment.limits(spec_tokens + 1, block)
        precision = settings.first_precision(layers.trained_with_fp8)
        for own in layers.shards(deployment.ranks, deployment.expert_parallel):
            geometry = Geometry(own.experts, own.hidden, own.intermediate, own.top_k, precision)
            plan = plan_layer(geometry, layers.experts, limits, settings)
            geometries.append(Planned(**msgspec.structs.asdict(plan), role=role))
    return PlanResult(True, geometries, max(plan.scratch_bytes for plan in geometries))
