"""Hooks on what changes a running server's weights: updates, load balancing, the memory saver."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.runtime_context import get_parallel

from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Obstacle, obstacles, refusal
from dsv41_moe.adapter.sglang.method import Dsv41Method, method_of
from dsv41_moe.kernels.refusal import Refusal

_UPDATER = f"{weight_updater.__name__}.WeightUpdater"
_SAVER = "sglang.srt.utils.torch_memory_saver_adapter._TorchMemorySaverAdapterReal"
_BALANCER = "sglang.srt.eplb.expert_location_updater"


def hooks(methods: Iterable[Dsv41Method]) -> Hooks:
    """`methods` follows all of this process's, since the memory saver knows of no model."""
    return {
        f"{_UPDATER}.update_weights_from_disk": _from_disk,
        f"{_UPDATER}.update_weights_from_tensor": _from_tensors,
        f"{_UPDATER}.end_weight_update": _end_update,
        f"{_SAVER}.resume": partial(_resume, methods),
        f"{_BALANCER}.update_expert_weights_single_layer": _move_experts,
    }


def _methods(updater: Any) -> dict[str, Dsv41Method]:
    """By the name of their layer."""
    modules = updater.get_model().named_modules()
    return {name: method for name, module in modules if (method := method_of(module))}


def _from_disk(stock: Function, updater: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang rolls back only the rank that failed, and the others may have taken the update."""
    methods, parallel = _methods(updater).values(), get_parallel()
    for method in methods:
        method.turned_down = None
    outcome = stock(updater, *args, **kwargs)
    for method in methods:
        if (error := method.turned_down) and parallel.tp_size * parallel.pp_size > 1:
            found = f"this rank turned down an update that others may have taken ({error.found})"
            method.close(Obstacle(found, "the same weights on all", "send a whole update"))
    return outcome


def _from_tensors(
    stock: Function, updater: Any, named_tensors: Any, load_format: str | None = None
) -> Any:
    """The direct format copies tensors to parameters as they are."""
    if load_format == "direct":
        methods = _methods(updater)
        for name, _ in named_tensors:
            if method := methods.get(name.rpartition(".")[0]):
                obstacle = obstacles.RELOADING._replace(remedy="send no load_format")
                return False, str(refusal(method.claimed.spec.name, obstacle))
    return stock(updater, named_tensors, load_format)


def _end_update(stock: Function, updater: Any, **kwargs: Any) -> Any:
    """From 1.0 on, the client can be told why an update failed. Before, the server stops."""
    try:
        return stock(updater, **kwargs)
    except Refusal as error:
        if not hasattr(weight_updater, "_unpaired_weight_halves_error"):
            raise
        return str(error)


def _resume(methods: Iterable[Dsv41Method], stock: Function, saver: Any, tag: str) -> Any:
    outcome = stock(saver, tag)
    if tag == GPU_MEMORY_TYPE_WEIGHTS:
        for method in methods:
            method.wake()
    return outcome


def _move_experts(
    stock: Function,
    *,
    routed_experts_weights: list[torch.Tensor],
    temp_buffers: list[torch.Tensor],
    **places: Any,
) -> Any:
    """EPLB sizes its buffers by one layer, and another's tensors differ if its precision does."""
    tensors = [tensor for tensor in routed_experts_weights if tensor.numel()]
    spares = [spare for spare in temp_buffers if spare.numel()]
    if [(each.shape, each.dtype) for each in tensors] != [(s.shape, s.dtype) for s in spares]:
        spares = [torch.empty_like(tensor) for tensor in tensors]
    return stock(routed_experts_weights=tensors, temp_buffers=spares, **places)
