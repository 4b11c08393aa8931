"""vLLM's real expert layer with no model around it: its own factory, quantisation and loader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedScaleMode
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.platforms import current_platform
from vllm.utils.flashinfer import autotune
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from dsv41_moe.adapter.drift.patch import patched
from dsv41_moe.adapter.engine import LayerShape, LoadedLayer, Rank, Routed, Weights
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm import loaders
from dsv41_moe.adapter.vllm.target import VLLM


@contextmanager
def rank(place: Rank, max_tokens: int) -> Iterator[Any]:
    """Make this process one of the tensor-parallel ranks."""
    folder, index, ranks, expert_parallel = place
    parallel = ParallelConfig(tensor_parallel_size=ranks, enable_expert_parallel=expert_parallel)
    config = VllmConfig(parallel_config=parallel)
    config.scheduler_config.max_num_batched_tokens = max_tokens
    with set_current_vllm_config(config), torch.inference_mode():
        address = (folder / "ranks").as_uri()
        distributed.init_distributed_environment(ranks, index, address, index, backend="gloo")
        distributed.initialize_model_parallel(ranks)
        if current_platform.is_cpu():
            from dsv41_moe.adapter.vllm import cpu

            cpu.install()
        else:
            init_workspace_manager(torch.device("cuda", index))
        with set_forward_context(None, config):
            yield config
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def _family_arguments(family: str) -> dict[str, Any]:
    if family == "gpt-oss":
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        return {
            "quant_config": GptOssMxfp4Config(),
            "has_bias": True,
            "activation": "swigluoai",
            "routed_experts_cls": GptOssRoutedExperts,
        }
    if family in loaders.DEEPSEEK:
        config = import_module(f"{loaders.DEEPSEEK[family]}.quant_config").DeepseekV4FP8Config
        quantization = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [32, 32] if family == "deepseek" else [128, 128],
            "scale_fmt": "ue8m0",
        }
        return {"quant_config": config.from_config(quantization), "swiglu_limit": 10.0}
    return {"quant_config": Mxfp4Config()}


def build(name: str, shape: LayerShape, **arguments: Any) -> Any:
    """The runner, router and all, of a layer whose `shape` is the whole of it over all ranks."""
    if shape.routed_scale != 1:
        arguments |= {
            "routed_scaling_factor": shape.routed_scale,
            "routed_scale_mode": RoutedScaleMode.OUTPUT,
        }
    with set_default_torch_dtype(torch.bfloat16), torch.device(current_platform.device_type):
        return FusedMoEFactory(
            shape.experts,
            shape.top_k,
            shape.hidden,
            shape.intermediate,
            prefix=name,
            **_family_arguments(shape.family) | arguments,
        )


def _build_share(shape: LayerShape) -> Any:
    config = get_current_vllm_config()
    name = f"layers.{len(config.compilation_config.static_forward_context)}.experts"
    if shape.shares == 1:
        return build(name, shape)
    with mock.patch.object(config.parallel_config, "enable_expert_parallel", True):
        return build(name, shape, tp_size=shape.shares)


def kernels_name(method: Any) -> str:
    return type(method.moe_kernel.fused_experts).__name__


def loaded_layer(
    shape: LayerShape, weights: Weights, settings: Settings | None, backend: str = "auto"
) -> LoadedLayer:
    """A layer that is ready to call: ours under `settings`, or if None on vLLM's `backend`."""
    choices = get_current_vllm_config().kernel_config
    with patched(VLLM, settings), mock.patch.object(choices, "moe_backend", backend):
        runner = _build_share(shape)
    loaders.load(runner, shape.own(), weights)
    layer = runner.routed_experts
    method = layer.quant_method
    method.process_weights_after_loading(layer)

    def bind(call: Routed) -> Callable[[], torch.Tensor]:
        tokens = torch.nn.functional.pad(call.tokens, (0, layer.hidden_size - shape.hidden))
        if method.is_monolithic:
            return partial(layer.forward_monolithic, tokens, call.logits)
        return partial(layer.forward_modular, tokens, call.topk_weights, call.topk_ids)

    def whole(call: Routed) -> torch.Tensor:
        output: torch.Tensor = runner(call.tokens.clone(), call.logits)
        return output

    kernels = kernels_name(method)
    tuning = autotune if "FlashInfer" in kernels else nullcontext
    size = sum(part.nbytes for part in layer.parameters())
    return LoadedLayer(kernels, bind, whole, size, getattr(method, "claimed", None), tuning)
