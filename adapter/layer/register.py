"""Every expert layer of a process: ours, or the engine's for a reason that the level allows."""

from collections.abc import Callable, Iterable
from logging import Logger
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.layer import obstacles
from dsv41_moe.adapter.layer.claim import LayerSpec, refusal
from dsv41_moe.adapter.layer.life import Layer
from dsv41_moe.adapter.layer.runtime import Runtime
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.status import Decline, ModelReport, RankReport, ranks
from dsv41_moe.kernels.refusal import Refusal

_REASON = "_dsv41_moe_declined"


def left(name: str, module: Any, obstacle: obstacles.Obstacle | None, strict: int) -> Decline:
    """An expert layer that is not ours. It has an `obstacle` if its experts are MXFP4."""
    if obstacle and strict:
        raise refusal(name, obstacle)
    if strict == 2:
        raise refusal(name, obstacles.OTHER_FORMAT)
    return Decline(name, getattr(module, _REASON, (obstacle or obstacles.OTHER_FORMAT).found))


def audit(model: str, found: Iterable[Layer | Decline]) -> ModelReport:
    """Report on a loaded model's expert layers, or refuse it if one of ours was not converted."""
    layers, declined = [], []
    for each in found:
        if isinstance(each, Layer):
            layers.append(each)
        else:
            declined.append(each)
    prepared = [layer.converted() for layer in layers]
    scratch = sum(
        lane.scratch.nbytes for lane in {lane for each in prepared for lane in each.lanes}
    )
    plans = list({id(each.plan): each.plan for each in prepared}.values())
    return ModelReport(model, [layer.report() for layer in layers], declined, scratch, plans)


class Register:
    def __init__(self, inspection: Inspection, logger: Logger) -> None:
        self.strict = inspection.settings.strict
        self._inspection, self._logger = inspection, logger
        self._entered: WeakSet[torch.nn.Module] = WeakSet()
        self.begin_engine()

    def begin_engine(self) -> None:
        """The layers that follow share no scratch, ledger or report with those before them."""
        self._runtime = Runtime(self._inspection.settings)
        self._models: WeakKeyDictionary[torch.nn.Module, ModelReport] = WeakKeyDictionary()
        self._met = False

    def claim(self, module: Any, describe: Callable[[Any], LayerSpec], group: Any) -> Layer | None:
        """Take an MXFP4 layer, refuse it, or at level 0 decline it. `group` has its ranks."""
        if not self._met:  # ranks that differ would wait for one another's votes
            ranks.meet(group.ranks, self._identity())
            self._met = True
        try:
            layer = Layer(describe(module), self._runtime)
        except Refusal as error:
            if self.strict:
                raise
            setattr(module, _REASON, error.found.partition(": ")[2])  # less the layer's name
            layer = None
        if not self.strict:  # one host may lack what another has, such as its GPU's admission
            ranks.meet(group.ranks, {"an expert layer": "taken" if layer else "declined"})
        return layer

    def enter(self, model: torch.nn.Module, report: ModelReport, *, log: bool) -> None:
        """Tell the other processes of an audited model. An engine's first is its target."""
        if model in self._entered:  # a reload changes nothing that is reported
            return
        self._entered.add(model)
        self._models[model] = report
        if self.strict == 2 and not self.has_layers():
            raise Refusal(
                f"{report.model} has no MXFP4 expert layer",
                f"a layer for our kernels, under {SWITCH}_STRICT=2",
                f"serve another model, or unset {SWITCH}_STRICT",
            )
        if log:
            report.log(self._logger, self._inspection.summary())
        ledger = self._runtime.ledger.address if self.has_layers() else None
        models = list(self._models.values())
        ranks.publish(RankReport(ranks.own_rank(), self._identity(), models, ledger))

    def has_layers(self) -> bool:
        return any(report.converted for report in self._models.values())

    def _identity(self) -> dict[str, str]:
        gpu = torch.cuda.get_device_capability() if torch.cuda.is_initialized() else "none"
        return self._inspection.identity() | {"the GPU's capability": str(gpu)}
