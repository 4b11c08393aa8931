"""What the layers of a process share: the settings, the plans, and a scratch for each device."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from dsv41_moe.adapter.layer.claim import LayerSpec
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.planning import LayerPlan, plan_layer
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import race, tables
from dsv41_moe.kernels.moe import Experts, LayerKey, Workspace
from dsv41_moe.kernels.plans import Precision, Schedule


class Prepared(NamedTuple):
    experts: Experts
    workspace: Workspace
    schedule: Schedule
    expert_map: torch.Tensor | None
    key: LayerKey
    plan: LayerPlan


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._workspaces: WeakValueDictionary[torch.device, Workspace] = WeakValueDictionary()
        self._tuned: dict[tables.TableKey, tuple[Override, ...]] = {}
        self._plan = cache(plan_layer)

    def plan(
        self, spec: LayerSpec, precision: Precision, tuned: tuple[Override, ...] = ()
    ) -> LayerPlan:
        geometry = spec.geometry(precision)
        return self._plan(geometry, spec.routed_experts, spec.limits, self.settings, tuned)

    def prepare(
        self, spec: LayerSpec, experts: Experts, expert_map: torch.Tensor | None
    ) -> Prepared:
        """Plan a converted layer, reserve its scratch, and compile its kernels."""
        workspace, key = self._workspace(experts.device), experts.layer.key(expert_map)
        plan = self.plan(spec, experts.precision)
        if experts.backend != "reference":
            table = tables.table_key(key, spec.routed_experts, experts.device)
            run = partial(race.race, experts, workspace, expert_map, plan.chunk)
            plan = self.plan(spec, experts.precision, self._tuned_plans(table, run))
        schedule = plan.schedule()
        experts.warm(schedule.chunk, workspace, expert_map, schedule.plans)
        return Prepared(experts, workspace, schedule, expert_map, key, plan)

    def _tuned_plans(
        self, key: tables.TableKey, run: Callable[[], list[Override]]
    ) -> tuple[Override, ...]:
        if key not in self._tuned:
            found = tables.tuned_table(key, run) if self.settings.tune else tables.stored_table(key)
            self._tuned[key] = tuple(found)
        return self._tuned[key]

    def _workspace(self, device: torch.device) -> Workspace:
        workspace = self._workspaces.get(device)
        if workspace is None:
            workspace = self._workspaces[device] = Workspace(device, self.settings.scratch_mb << 20)
        return workspace
