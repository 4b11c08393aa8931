"""A worker extension whose import puts a probe into a vLLM worker."""

from functools import partial
from typing import Any
from unittest import mock

import torch
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.v1.worker.gpu_worker import Worker

from dsv41_moe.adapter.drift.patch import Around, Function
from dsv41_moe.adapter.probe.agent import Probe
from dsv41_moe.adapter.probe.taps import Taps


class Rig:
    """vLLM asks for a class."""


def _experts(taps: Taps, stock: Function, runner: Any, **call: Any) -> Any:
    inputs = call["hidden_states"], call["router_logits"]
    return taps.around(runner.routed_experts.layer_name, *inputs, partial(stock, runner, **call))


def _sample(probe: Probe, stock: Function, hidden: Any, batch: Any, *rest: Any) -> Any:
    compute, rows = probe.model.compute_logits, slice(batch.num_tokens)

    def compute_and_force(states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = compute(states)
        probe.sample(logits, batch.input_ids[rows], batch.positions[rows])
        return logits

    with mock.patch.object(probe.model, "compute_logits", compute_and_force):
        return stock(hidden, batch, *rest)


def _load(stock: Function, worker: Any, **options: Any) -> None:
    stock(worker, **options)
    taps, runner, config = Taps(GroupCoordinator), worker.model_runner, worker.model_config
    MoERunner._apply_quant_method = Around(MoERunner._apply_quant_method, partial(_experts, taps))
    heads = 1 if config.use_mla else config.get_total_num_kv_heads()
    probe = Probe(taps, worker.get_model(), heads, lambda: runner.kv_caches)
    runner.sample = partial(_sample, probe, runner.sample)


Worker.load_model = Around(Worker.load_model, _load)
