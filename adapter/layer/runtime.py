"""What the layers of an engine share: settings, plans, a ledger, and a scratch for each lane."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from dsv41_moe.adapter.layer.claim import LayerSpec
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.planning import LayerPlan, plan_layer
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.status.ledger import FAULT, MAX_LAYERS, Ledger, counters_at
from dsv41_moe.adapter.tuning import race, tables
from dsv41_moe.kernels.faults import NO_WEIGHTS, fault_word
from dsv41_moe.kernels.moe import Experts, LayerKey, Workspace
from dsv41_moe.kernels.plans import Precision, Schedule
from dsv41_moe.kernels.refusal import Refusal

_PORTABLE_AND_MAPPED = 3


@cache  # for good: a captured graph may outlive its layers
def _words(ledger: Ledger, for_gpu: bool) -> torch.Tensor:
    """A ledger as a tensor that kernels can write to."""
    with torch.inference_mode(False):
        words = torch.frombuffer(ledger.words, dtype=torch.int64)
    if for_gpu:
        runtime = torch.cuda.cudart()
        if error := int(
            runtime.cudaHostRegister(words.data_ptr(), words.nbytes, _PORTABLE_AND_MAPPED)
        ):
            raise Refusal(
                f"the GPU cannot map host memory: CUDA error {error}",
                "page-locked memory for the counters and the fault word",
                "turn confidential computing off",
            )
    return words


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Prepared(NamedTuple):
    experts: Experts
    workspace: Workspace
    schedule: Schedule
    expert_map: torch.Tensor | None
    key: LayerKey
    plan: LayerPlan
    lanes: tuple[Workspace, ...]
    """One for each of the calls that can overlap. The first is `workspace`."""


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._workspaces: WeakValueDictionary[tuple[torch.device, int], Workspace] = (
            WeakValueDictionary()
        )
        self._tuned: dict[tables.TableKey, tuple[Override, ...]] = {}
        self._plan = cache(plan_layer)
        self._tags = count()

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.create()

    def plan(
        self, spec: LayerSpec, precision: Precision, tuned: tuple[Override, ...] = ()
    ) -> LayerPlan:
        geometry = spec.geometry(precision)
        return self._plan(geometry, spec.routed_experts, spec.limits, self.settings, tuned)

    def prepare(
        self, spec: LayerSpec, experts: Experts, expert_map: torch.Tensor | None
    ) -> Prepared:
        """Plan a converted layer, reserve its scratch, compile its kernels, and start its count."""
        lanes = tuple(self._workspace(experts.device, lane) for lane in range(spec.limits.lanes))
        workspace, key = lanes[0], experts.layer.key(expert_map)
        plan = self.plan(spec, experts.precision)
        if experts.backend != "reference":
            table = tables.table_key(experts, expert_map, spec.routed_experts)
            run = partial(race.race, experts, workspace, expert_map, plan.chunk)
            plan = self.plan(spec, experts.precision, self._tuned_plans(table, run))
        schedule = plan.schedule()
        experts.warm(schedule.chunk, workspace, expert_map, schedule.plans)
        for other in lanes[1:]:
            other.reserve(experts.geometry, schedule.chunk)
        self._enter_in_ledger(experts, lanes)
        return Prepared(experts, workspace, schedule, expert_map, key, plan, lanes)

    def close(self, experts: Experts) -> None:
        """Make a fault of any call that the device counts from now on."""
        synchronize(experts.device)
        self.ledger.close(experts.tag, fault_word(experts.tag, NO_WEIGHTS))

    def report_call(self, experts: Experts) -> None:
        """Of a closed layer, which was refused before the device could count it."""
        words = self.ledger.words
        words[FAULT] = words[FAULT] or fault_word(experts.tag, NO_WEIGHTS)

    def open_again(self, experts: Experts) -> None:
        synchronize(experts.device)
        self.ledger.open_again(experts.tag)

    def _enter_in_ledger(self, experts: Experts, lanes: Sequence[Workspace]) -> None:
        experts.tag = next(self._tags)
        if experts.tag >= MAX_LAYERS:
            found = f"its engine has {MAX_LAYERS} other layers of ours on this rank"
            raise Refusal(found, f"at most {MAX_LAYERS} in all", "raise --pipeline-parallel-size")
        words = _words(self.ledger, experts.device.type == "cuda")
        experts.counters = words[counters_at(experts.tag)]
        for workspace in lanes:
            workspace.fault = words[FAULT : FAULT + 1].view(torch.int32)[:1]

    def _tuned_plans(
        self, key: tables.TableKey, run: Callable[[], list[Override]]
    ) -> tuple[Override, ...]:
        if key not in self._tuned:
            found = tables.tuned_table(key, run) if self.settings.tune else tables.known_table(key)
            self._tuned[key] = tuple(found)
        return self._tuned[key]

    def _workspace(self, device: torch.device, lane: int) -> Workspace:
        workspace = self._workspaces.get((device, lane))
        if workspace is None:
            workspace = Workspace(device, self.settings.scratch_limit)
            self._workspaces[device, lane] = workspace
        return workspace
