"""Copies of what passes through each expert layer. The device makes them, so graphs' replays do."""

from collections.abc import Callable
from typing import Any

import torch

from dsv41_moe.adapter.drift.patch import Around
from dsv41_moe.adapter.layer import Layer
from dsv41_moe.adapter.probe.records import MAX_ROWS, Tapped

_PAST_EVERY_EXPERT = 1 << 20


class Taps:
    """An engine runs a layer eagerly before it captures it, which is when its buffers are made."""

    def __init__(self, coordinator: Any) -> None:
        """`coordinator` is the engine's class of groups of ranks."""
        self.layers: dict[str, Layer] = {}
        self.joins = torch.zeros((), dtype=torch.int64)
        self.eager_calls = 0
        self._kept: dict[str, Tapped] = {}
        self._id_offsets: dict[str, torch.Tensor] = {}
        self._unjoined: str | None = None
        Layer.run = Around(Layer.run, self._run)  # type: ignore[method-assign]
        coordinator.all_reduce = Around(coordinator.all_reduce, self._join)

    def keep(self, layer: str, tap: str, rows: torch.Tensor) -> None:
        kept = self._kept.setdefault(layer, {})
        if tap not in kept:
            kept[tap] = rows.new_zeros(MAX_ROWS, rows.shape[1])
        kept[tap][: len(rows)] = rows[:MAX_ROWS]

    def around(
        self, layer: str, tokens: torch.Tensor, logits: torch.Tensor, experts: Callable[[], Any]
    ) -> Any:
        """Tap the engine's call of a layer's experts, whose result is or ends with their output."""
        self.keep(layer, "input", tokens)
        self.keep(layer, "logits", logits)
        result = experts()
        self.keep(layer, "output", result[-1] if isinstance(result, tuple) else result)
        self._unjoined = layer
        return result

    def read(self, rows: int) -> dict[str, Tapped]:
        return {
            layer: {tap: kept[:rows].to("cpu", copy=True) for tap, kept in taps.items()}
            for layer, taps in self._kept.items()
        }

    def spoil(self, spoilt: str | None) -> None:
        """From the next call on, the first id of that layer, and of no other, names no expert."""
        for layer, offset in self._id_offsets.items():
            offset.fill_(_PAST_EVERY_EXPERT if layer == spoilt else 0)

    def _run(
        self,
        stock: Callable[..., torch.Tensor],
        layer: Layer,
        tokens: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *rest: Any,
    ) -> torch.Tensor:
        name = layer.spec.name
        if name not in self.layers:
            self.layers[name], self._id_offsets[name] = layer, ids.new_zeros(1)
        self.eager_calls += 1
        ids = ids.clone()
        ids[:1, 0] += self._id_offsets[name]
        output = stock(layer, tokens, ids, weights, *rest)
        for tap, rows in (("ids", ids), ("weights", weights), ("ours", output)):
            self.keep(name, tap, rows)
        return output

    def _join(self, stock: Callable[..., Any], group: Any, partial: Any, **options: Any) -> Any:
        """A layer's join is the first sum over ranks that follows it."""
        layer, self._unjoined = self._unjoined, None
        if layer is None or group.world_size == 1:
            return stock(group, partial, **options)
        self.keep(layer, "partial", partial.flatten(0, -2))
        joined = stock(group, partial, **options)
        self.keep(layer, "joined", joined.flatten(0, -2))
        self.joins = self.joins.to(partial.device).add_(1)
        return joined
