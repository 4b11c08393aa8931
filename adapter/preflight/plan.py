"""What a server would prepare for a model. It needs no engine, GPU or torch."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from dsv41_moe.adapter.planning import LayerPlan, plan_layer
from dsv41_moe.adapter.planning.launch import Defaults, Launch
from dsv41_moe.adapter.preflight.model import ExpertLayers, read_model
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.plans import Geometry

Role = Literal["target", "draft"]


@dataclass(frozen=True)
class Deployment:
    model: str
    engine: Defaults
    launch: Launch


class Planned(LayerPlan, frozen=True):
    role: Role


class PlanResult(msgspec.Struct, frozen=True):
    ok: bool
    geometries: list[Planned]
    scratch_bytes: int
    """Of one device: its layers share the largest."""


def run_plan(deployment: Deployment, settings: Settings) -> PlanResult:
    engine, launch = deployment.engine, deployment.launch
    model = read_model(deployment.model, engine)
    parts: list[tuple[Role, ExpertLayers]] = [("target", model.target)]
    if launch.spec_tokens and model.draft:
        parts.append(("draft", model.draft))
    geometries = []
    for role, layers in parts:
        limits = engine.limits(launch, model.format, role == "draft")
        precision = settings.first_precision(layers.trained_with_fp8)
        for own in layers.shards(launch, engine):
            geometry = Geometry(own.experts, own.hidden, own.intermediate, own.top_k, precision)
            plan = plan_layer(geometry, layers.experts, limits, settings)
            geometries.append(Planned(**msgspec.structs.asdict(plan), role=role))
    return PlanResult(True, geometries, max(plan.scratch_bytes for plan in geometries))
