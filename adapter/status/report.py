"""The expert layers of one model on one rank."""

from collections import Counter
from logging import Logger

import msgspec

from dsv41_moe.adapter.planning import LayerPlan


class LayerReport(msgspec.Struct, frozen=True):
    name: str
    precision: str
    backend: str
    weight_bytes: int
    convert_seconds: float
    warm_seconds: float


class ModelReport(msgspec.Struct, frozen=True):
    model: str
    converted: list[LayerReport]
    layers_total: int
    """Expert layers in any format."""
    scratch_bytes: int
    plans: list[LayerPlan]
    """One for each geometry."""

    @property
    def backend(self) -> str:
        return ", ".join(sorted({layer.backend for layer in self.converted})) or "none"

    def summary(self) -> str:
        """The start-up log's line."""
        counts = Counter(layer.precision for layer in self.converted)
        precision = " and ".join(
            name if len(counts) == 1 else f"{name} in {count}" for name, count in counts.items()
        )
        caveat = " (slow: not the tuned kernels)" if "reference" in self.backend else ""
        converting = sum(layer.convert_seconds for layer in self.converted)
        warming = sum(layer.warm_seconds for layer in self.converted)
        return (
            f"dsv41-moe: {self.model}: {len(self.converted)} of {self.layers_total} expert layers "
            f"converted, precision {precision}, backend {self.backend}{caveat}, "
            f"scratch {-(-self.scratch_bytes >> 20)} MiB; "
            f"{converting:.2f} s to convert, {warming:.2f} s to warm up"
        )

    def log(self, logger: Logger, checked: str) -> None:
        """The start-up log of a model with layers of ours. `checked` is what the checks found."""
        if not self.converted:
            return
        logger.info("dsv41-moe: %s", checked)
        logger.info("%s", self.summary())
        for plan in self.plans:
            logger.info("dsv41-moe: %s, plans %s", plan.summary(), plan.table())
        for warning in dict.fromkeys(text for plan in self.plans for text in plan.warnings()):
            logger.warning("dsv41-moe: %s", warning)
