"""What a server would prepare for a model. It needs no engine, GPU or torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from dsv41_moe.adapter.planning import LayerPlan, Limits, plan_layer
from dsv41_moe.adapter.planning.launch import Defaults, Launch
from dsv41_moe.adapter.preflight.config import Config
from dsv41_moe.adapter.preflight.model import ExpertLayers, read_model
from dsv41_moe.adapter.preflight.shards import Split, shards
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import shipped
from dsv41_moe.kernels.plans import Geometry

Role = Literal["target", "draft"]


@dataclass(frozen=True)
class Deployment:
    model: str
    engine: Defaults
    launch: Launch


class Planned(LayerPlan, frozen=True):
    role: Role
    shipped_table: bool
    """Whether one decides the plans, on a GPU that tables are shipped for."""


class PlanResult(msgspec.Struct, frozen=True):
    ok: bool
    geometries: list[Planned]
    scratch_bytes: int
    """Of one device: its layers share the largest."""


class RankLayer(NamedTuple):
    """A kind of expert layer, as a rank has it."""

    role: Role
    layer: shipped.Layer
    routed_experts: int
    limits: Limits


def rank_layers(
    deployment: Deployment, settings: Settings, *, loadable: bool = False
) -> Iterator[RankLayer]:
    """If `loadable`, what we could plan for and the engine would not load is refused too."""
    engine, launch, config = deployment.engine, deployment.launch, Config(deployment.model)
    if loadable:
        config.require_utf8()
    model = read_model(deployment.model, config, engine, launch)
    parts: dict[Role, ExpertLayers] = {"target": model.target}
    if launch.spec_tokens and model.draft:
        parts["draft"] = model.draft
    Split(engine, list(parts.values()), model.heads).require(launch, attention=loadable)
    mapped = engine.deals_experts(launch)
    for role, layers in parts.items():
        limits = engine.limits(launch, model.format, role == "draft")
        precision = settings.first_precision(layers.trained_with_fp8)
        for own in shards(layers, engine.expert_ranks(launch), launch.expert_parallel):
            geometry = Geometry(own.experts, own.hidden, own.intermediate, own.top_k, precision)
            layer = shipped.served_layer(geometry, settings, biased=layers.biased, mapped=mapped)
            yield RankLayer(role, layer, layers.experts, limits)


def _plan(layers: Iterable[RankLayer], settings: Settings) -> PlanResult:
    geometries = []
    for role, layer, routed_experts, limits in layers:
        table = shipped.table(shipped.Match(*shipped.USUAL_GPU, layer, routed_experts))
        plan = plan_layer(layer.geometry, routed_experts, limits, settings, table)
        fields = msgspec.structs.asdict(plan)
        geometries.append(Planned(**fields, role=role, shipped_table=bool(table)))
    return PlanResult(True, geometries, max(plan.scratch_bytes for plan in geometries))


def run_plan(deployment: Deployment, settings: Settings) -> PlanResult:
    return _plan(rank_layers(deployment, settings), settings)


def verify_deployment(deployment: Deployment, settings: Settings) -> PlanResult:
    """The plan of a model that is to be served as it is."""
    return _plan(rank_layers(deployment, settings, loadable=True), settings)
