"""The places where we hook vLLM."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from dsv41_moe.adapter.layer import RELOADING, Runtime, refusal
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.vllm import audit, method
from dsv41_moe.kernels.refusal import Refusal

logger = init_logger("vllm.dsv41_moe")  # under vLLM's handlers

Stock = Callable[..., Any]
_LOADER = "vllm.model_executor.model_loader"


class Patch:
    """Applies as a whole or not at all, and can be undone."""

    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime
        self._applied = ExitStack()

    def apply(self) -> None:
        hooks: dict[str, Callable[..., Any]] = {
            "vllm.model_executor.layers.fused_moe.RoutedExperts._get_quant_method": self._claim,
            f"{_LOADER}.base_loader.BaseModelLoader.create_model": _after_building,
            f"{_LOADER}.utils.finalize_model_weights": _after_loading,
            f"{_LOADER}.reload.lifecycle.begin_direct_reload": _before_reloading,
            f"{_LOADER}.reload.lifecycle.initialize_layerwise_reload": _before_reloading,
            "vllm.config.VllmConfig.compile_factors": _compile_factors,
        }
        with ExitStack() as stack:
            for symbol, hook in hooks.items():
                stack.enter_context(mock.patch(symbol, _around(_find(symbol), hook)))
            self._applied = stack.pop_all()

    def undo(self) -> None:
        self._applied.close()

    def _claim(self, stock: Stock, layer: Any, *args: Any, **kwargs: Any) -> Any:
        with method.no_backend_search():
            return method.choose(layer, stock(layer, *args, **kwargs), self._runtime())


def _find(symbol: str) -> Stock:
    try:
        found: Stock = resolve_name(symbol)
    except (ImportError, AttributeError) as error:
        raise Refusal(
            f"vLLM {version('vllm')} has no {symbol}",
            "vLLM 0.36.0",
            f"install that release, or set {SWITCH}=0 to serve on the engine's own kernels",
        ) from error
    return found


def _around(stock: Stock, hook: Callable[..., Any]) -> Stock:
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(stock, *args, **kwargs)

    return hooked


def _after_building(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    audit.our_layers(model)  # refuse now what would otherwise be refused after minutes of loading
    return model


def _after_loading(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    report = audit.report(model)
    if report.converted and get_tensor_model_parallel_rank() == 0:
        logger.info("%s", report.summary())


def _before_reloading(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    for layer in audit.our_layers(model):
        raise refusal(layer.spec.name, RELOADING)
    return stock(model, *args, **kwargs)


def _compile_factors(stock: Stock, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Stock kernels pad a layer's input, and ours do not: compiled graphs must not be shared."""
    return {**stock(*args, **kwargs), "dsv41_moe": version("dsv41-moe")}
