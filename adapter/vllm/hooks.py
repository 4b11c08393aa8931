"""The places where we hook vLLM's workers."""

from functools import partial
from typing import Any

from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import LayerSpec, Register, cache_key
from dsv41_moe.adapter.status import ranks
from dsv41_moe.adapter.vllm import audit, formats, modes, reloads, translate, variants
from dsv41_moe.adapter.vllm.method import Dsv41Method, sharing
from dsv41_moe.adapter.vllm.target import WATCHED

logger = init_logger("vllm.dsv41_moe")  # under vLLM's handlers

_LAYER = "vllm.model_executor.layers.fused_moe.RoutedExperts"
_LOADER = "vllm.model_executor.model_loader"
_WORKER = "vllm.v1.worker.worker_base.WorkerWrapperBase"


def hooks(inspection: Inspection) -> Hooks:
    register = Register(inspection, logger)
    return {
        f"{_LAYER}._get_quant_method": partial(_claim, register),
        f"{_LOADER}.base_loader.BaseModelLoader.create_model": partial(_after_building, register),
        f"{_LOADER}.utils.finalize_model_weights": partial(_after_loading, register),
        f"{_WORKER}.init_device": partial(_before_loading, register),
        f"{_WORKER}.initialize_from_config": partial(_before_serving, register),
        f"{_LAYER}.update_expert_map": _remap,
        "vllm.config.VllmConfig.compile_factors": _compile_factors,
        **reloads.hooks(),
    }


def _describe(layer: Any, method: Any) -> LayerSpec:
    return modes.as_dispatched(translate.describe(layer, method), layer.moe_config)


def _claim(register: Register, stock: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
    with variants.no_backend_search():
        chosen = stock(layer, *args, **kwargs)
        if not formats.is_mxfp4(chosen):
            return chosen
        describe = partial(_describe, method=chosen)
        if claimed := register.claim(layer, describe, sharing(layer.moe_config)):
            return variants.in_place_of(chosen, layer.moe_config, claimed)
    return stock(layer, *args, **kwargs)


def _before_loading(register: Register, stock: Function, worker: Any) -> Any:
    """A process can hold several engines, whose steps need not take turns."""
    register.begin_engine()
    return stock(worker)


def _after_building(register: Register, stock: Function, *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    audit.walk(model, register.strict)  # refuse now, and not after minutes of loading
    return model


def _after_loading(
    register: Register, stock: Function, model: Any, *args: Any, **kwargs: Any
) -> None:
    stock(model, *args, **kwargs)
    report = audit.report(model, register.strict)
    register.enter(model, report, log=get_tp_group().rank_in_group == 0)


def _before_serving(register: Register, stock: Function, worker: Any, *args: Any) -> Any:
    if register.has_layers() and not getattr(worker, WATCHED, False):
        raise ranks.absent(f"the engine core above rank {ranks.own_rank()}")
    reloads.watch_sleep(worker.worker)
    return stock(worker, *args)


def _remap(stock: Function, layer: Any) -> None:
    """vLLM makes a new expert map, and graphs hold the address of the old one."""
    old = layer.expert_map
    stock(layer)
    if isinstance(method := layer.quant_method, Dsv41Method):
        method.keep_expert_map(layer, old)


def _compile_factors(stock: Function, config: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Stock kernels pad a layer's input, and ours do not: compiled graphs must not be shared."""
    ours = cache_key(audit.configured_layers(config))
    return {**stock(config, *args, **kwargs), "dsv41_moe": ours}
