"""The expert layers of one rank, as they were at start-up."""

from collections import Counter
from collections.abc import Iterator
from logging import Logger
from typing import NamedTuple

import msgspec

from dsv41_moe.adapter.planning import LayerPlan
from dsv41_moe.adapter.status.ledger import Address


class Decline(NamedTuple):
    """An expert layer that stays on the engine's kernels."""

    name: str
    reason: str


class LayerReport(msgspec.Struct, frozen=True):
    name: str
    tag: int
    """Its place in the rank's ledger."""
    precision: str
    backend: str
    numeric_class: str
    """Layers of one class give the same bits for the same weights and inputs."""
    weight_bytes: int
    convert_seconds: float
    warm_seconds: float


class ModelReport(msgspec.Struct, frozen=True):
    model: str
    converted: list[LayerReport]
    declined: list[Decline]
    scratch_bytes: int
    plans: list[LayerPlan]
    """One for each geometry."""

    @property
    def layers_total(self) -> int:
        return len(self.converted) + len(self.declined)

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
        """The start-up log of a model with expert layers. `checked` is what the checks found."""
        for reason in dict.fromkeys(reason for _, reason in self.declined):
            names = [each.name for each in self.declined if each.reason == reason]
            logger.warning(
                "dsv41-moe: %s: %d of %d expert layers stay on the engine's kernels (%s): %s",
                *(self.model, len(names), self.layers_total, reason, ", ".join(names)),
            )
        if not self.converted:
            return
        logger.info("dsv41-moe: %s", checked)
        logger.info("%s", self.summary())
        for plan in self.plans:
            logger.info("dsv41-moe: %s, plans %s", plan.summary(), plan.table())
        for warning in dict.fromkeys(text for plan in self.plans for text in plan.warnings()):
            logger.warning("dsv41-moe: %s", warning)


class Relay(msgspec.Struct, frozen=True):
    """Where to ask for a host's ledgers: torch's key-value store, and the start of its keys."""

    host: str
    port: int
    name: str


class RankReport(msgspec.Struct, frozen=True):
    rank: int
    identity: dict[str, str]
    models: list[ModelReport]
    """The target, and then its drafts."""
    ledger: Address | None
    """None if no layer is ours."""
    host: str = ""
    """Where it was published."""
    relay: Relay | None = None
    """Only in a server that spans hosts."""

    def _prefixed(self) -> Iterator[tuple[str, ModelReport]]:
        """A draft's layers can have the names of its target's."""
        for index, model in enumerate(self.models):
            yield ("" if index == 0 else "draft:" if index == 1 else f"draft{index}:"), model

    def converted(self) -> Iterator[LayerReport]:
        for prefix, model in self._prefixed():
            for layer in model.converted:
                yield msgspec.structs.replace(layer, name=prefix + layer.name)

    def declined(self) -> Iterator[Decline]:
        for prefix, model in self._prefixed():
            yield from (Decline(prefix + name, reason) for name, reason in model.declined)

    def numeric_classes(self) -> dict[str, str]:
        classes = {name: "that of the engine's kernels" for name, _ in self.declined()}
        classes |= {layer.name: layer.numeric_class for layer in self.converted()}
        return {f"the numeric class of {name}": each for name, each in classes.items()}


def decode_reports(text: str) -> list[RankReport]:
    return msgspec.json.decode(text, type=list[RankReport])
