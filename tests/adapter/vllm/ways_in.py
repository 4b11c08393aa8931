"""The ways into the patch, taken in a given order, and what each leaves behind."""

from pkgutil import resolve_name
from unittest import mock

from vllm.plugins import load_general_plugins

from dsv41_moe.adapter.drift.patch import Patch
from dsv41_moe.adapter.engine import LayerShape, Rank
from dsv41_moe.adapter.settings import read_settings
from dsv41_moe.adapter.vllm import plugin, standalone
from dsv41_moe.adapter.vllm.target import VLLM
from dsv41_moe.kernels.refusal import Refusal

HOOKED = (
    "vllm.model_executor.model_loader.base_loader.BaseModelLoader.create_model",
    "vllm.model_executor.model_loader.utils.finalize_model_weights",
    "vllm.config.VllmConfig.compile_factors",
)


def no_unquantized_search():
    """On a CPU, vLLM has no expert kernels of its own to search among."""
    module = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
    return mock.patch(f"{module}.select_unquantized_moe_backend", return_value=(None, None))


def _take(way, name):
    if way == "entry point":
        return load_general_plugins()
    if way == "register":
        return plugin.register()
    if way == "patch":
        return Patch(VLLM, read_settings()).apply()
    arguments = {"quant_config": None} if way == "bf16" else {}
    shape = LayerShape("plain" if way == "bf16" else way, 4, 64, 64, 2)
    with no_unquantized_search():
        return type(standalone.build(name, shape, **arguments).routed_experts.quant_method).__name__


def take(folder, *ways):
    """For each way, its refusal or the method of the layer that it built, and the hooks set."""
    stock, results = [resolve_name(symbol) for symbol in HOOKED], []
    with standalone.rank(Rank(folder), 8):
        for index, way in enumerate(ways):
            try:
                outcome = _take(way, f"layers.{index}.experts")
            except Refusal as refusal:
                outcome = refusal
            now = map(resolve_name, HOOKED)
            results.append((outcome, sum(a is not b for a, b in zip(now, stock, strict=True))))
    return results
