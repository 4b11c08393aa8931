"""A rank's probe: it forces each step's token, records the step, and answers the command."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Client, Connection
from typing import Any

import torch

from dsv41_moe.adapter.drift.target import Installed, Target
from dsv41_moe.adapter.probe import records
from dsv41_moe.adapter.probe.records import Layout, Order, Step, Tapped, Walk, digest
from dsv41_moe.adapter.probe.taps import Taps
from dsv41_moe.adapter.status import RankReport, ranks
from dsv41_moe.kernels.moe import Backend, Experts, Stages

_STRAGGLER_SECONDS = 60


def _words(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The memory under some tensors, once each."""
    storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}.values()
    whole = (t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in storages)
    return [each[: len(each) // 8 * 8].view(torch.int64) for each in whole]


class Probe:
    """Its public methods after `sample` run on a thread of its own, while the engine is idle."""

    def __init__(
        self, taps: Taps, model: Any, cache_heads: int, caches: Callable[[], Iterable[torch.Tensor]]
    ) -> None:
        self.taps, self.model = taps, model
        self._cache_heads, self._caches = cache_heads, caches
        self._device = torch.device("cpu")
        if torch.cuda.is_initialized():
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._memory: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each cache, and what it held before the first walk."""
        self._vocabulary = 0
        self._order, self._taken = Order([]), 0
        self._steps: list[Step] = []
        self._stepped = threading.Condition()
        link = Client(os.environ[records.SOCKET_VARIABLE], "AF_UNIX")
        records.send(link, ranks.own_rank())
        threading.Thread(target=self._answer, args=(link,), daemon=True).start()

    def _answer(self, link: Connection) -> None:
        while True:
            try:
                function, arguments = records.receive(link)
            except (EOFError, ConnectionError):  # the command has gone
                return
            try:
                with torch.inference_mode():
                    answer = function(self, *arguments)
                if self._device.type == "cuda":
                    torch.cuda.synchronize(self._device)
            except Exception as error:
                traceback.print_exc()
                answer = RuntimeError(repr(error))
            records.send(link, answer)

    def sample(self, logits: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        """Called with each step's logits, which it overwrites, before the engine samples them."""
        self._vocabulary = logits.shape[-1]
        with self._stepped:
            order, step = self._order, self._taken
            if step >= len(order.answers):
                return
            if order.record:
                finite, layers = bool(logits.isfinite().all()), self.taps.read(len(tokens))
                inputs = tokens.tolist(), positions.tolist()
                self._steps.append(Step(*inputs, digest(logits), finite, self._written(), layers))
            if order.fault and step in (order.fault[0] - 1, order.fault[0]):
                self.taps.spoil(order.fault[1] if step < order.fault[0] else None)
            logits.fill_(-torch.inf)[:, order.answers[step]].zero_()
            self._taken += 1
            self._stepped.notify()

    def _written(self) -> str:
        """Sorted, since an engine gives the same request other blocks each time."""
        words = torch.cat([cache[cache != before] for cache, before in self._memory])
        return digest(words[words != 0].sort().values)

    def begin(self, order: Order) -> None:
        if order.record:
            self._memory = self._memory or [(each, each.clone()) for each in _words(self._caches())]
            for cache, before in self._memory:
                cache.copy_(before)
        self.taps.spoil(None)
        self.taps.joins.zero_()
        self.taps.eager_calls = 0
        self._order, self._taken, self._steps = order, 0, []

    def finish(self) -> Walk:
        """The request has its answer, for which it need not have waited for this rank."""
        with self._stepped:
            self._stepped.wait_for(
                lambda: self._taken == len(self._order.answers), _STRAGGLER_SECONDS
            )
            self._order = Order([])
            return Walk(self._steps, int(self.taps.joins), self.taps.eager_calls)

    def reports(self) -> list[RankReport]:
        return ranks.gather()

    def release(self, target: Target) -> str:
        return f"{target.title} {Installed(target).release}"

    def layout(self) -> Layout:
        specs = [layer.spec for layer in self.taps.layers.values()]
        sizes = [(spec.experts, spec.routed_experts, spec.intermediate) for spec in specs]
        on_gpu = self._device.type == "cuda"
        return Layout(
            ranks.own_rank(),
            torch.distributed.get_world_size(),
            torch.cuda.get_device_name(self._device) if on_gpu else "cpu",
            *(sizes[0] if sizes else (0, 0, 0)),
            self._vocabulary,
            self._cache_heads,
            any("shared_expert" in name for name, _ in self.model.named_modules()),
        )

    def use(self, backend: Backend) -> None:
        for layer in self.taps.layers.values():
            layer.converted().experts.backend = backend

    def trace(self, calls: dict[str, Tapped], backend: Backend | None = None) -> dict[str, Stages]:
        """Each layer's stages for the last row of a call, under the plan that serving gives it."""
        traces = {}
        for name, call in calls.items():
            experts, _, schedule, expert_map, *_ = self.taps.layers[name].converted()
            x, ids, weights = (call[tap].to(self._device) for tap in ("input", "ids", "weights"))
            plan = schedule.plan_for(len(x))
            traced = Experts(experts.layer, backend or experts.backend)
            stages = traced.trace(x, ids, weights, expert_map, plan=plan)
            traces[name] = Stages(*(stage[-1].to("cpu", copy=True) for stage in stages))
        return traces
