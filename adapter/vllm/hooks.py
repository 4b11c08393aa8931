"""The places where we hook vLLM."""

from functools import partial
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Runtime, cache_key, obstacles, refusal
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm import audit, method

logger = init_logger("vllm.dsv41_moe")  # under vLLM's handlers

_LOADER = "vllm.model_executor.model_loader"


def hooks(settings: Settings, checked: str) -> Hooks:
    """`checked` says what the checks found, for the log."""
    claim = partial(_claim, Runtime(settings))
    return {
        "vllm.model_executor.layers.fused_moe.RoutedExperts._get_quant_method": claim,
        f"{_LOADER}.base_loader.BaseModelLoader.create_model": _after_building,
        f"{_LOADER}.utils.finalize_model_weights": partial(_after_loading, checked),
        f"{_LOADER}.reload.lifecycle.begin_direct_reload": _before_reloading,
        f"{_LOADER}.reload.lifecycle.initialize_layerwise_reload": _before_reloading,
        "vllm.config.VllmConfig.compile_factors": _compile_factors,
    }


def _claim(runtime: Runtime, stock: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
    with method.no_backend_search():
        return method.choose(layer, stock(layer, *args, **kwargs), runtime)


def _after_building(stock: Function, *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    audit.our_layers(model)  # refuse now what would otherwise be refused after minutes of loading
    return model


def _after_loading(checked: str, stock: Function, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    report = audit.report(model)
    if report.converted and get_tensor_model_parallel_rank() == 0:
        report.log(logger, checked)


def _before_reloading(stock: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    for layer in audit.our_layers(model):
        raise refusal(layer.spec.name, obstacles.RELOADING)
    return stock(model, *args, **kwargs)


def _compile_factors(stock: Function, config: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Stock kernels pad a layer's input, and ours do not: compiled graphs must not be shared."""
    ours = cache_key(audit.configured_layers(config))
    return {**stock(config, *args, **kwargs), "dsv41_moe": ours}
