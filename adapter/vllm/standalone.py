"""vLLM's real expert layer with no model around it: its own factory, quantisation and loader."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm import distributed
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from dsv41_moe.adapter.engine import LayerShape, LoadedLayer, Routed, Weights
from dsv41_moe.adapter.layer import Runtime
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm.patch import Patch


@contextmanager
def rank(
    meeting_place: Path, max_tokens: int, index: int = 0, ranks: int = 1, **parallel: Any
) -> Iterator[Any]:
    """Make this process one of `ranks` tensor-parallel ranks, which share a folder."""
    config = VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=ranks, **parallel))
    config.scheduler_config.max_num_batched_tokens = max_tokens
    with set_current_vllm_config(config), torch.inference_mode():
        address = (meeting_place / "ranks").as_uri()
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
    if family == "deepseek":
        from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

        quantization = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [32, 32],
            "scale_fmt": "ue8m0",
        }
        return {"quant_config": DeepseekV4FP8Config.from_config(quantization), "swiglu_limit": 10.0}
    return {"quant_config": Mxfp4Config()}


def build(name: str, shape: LayerShape, **arguments: Any) -> Any:
    """The runner, router and all, of a layer whose `shape` is the whole of it over all ranks."""
    with set_default_torch_dtype(torch.bfloat16), torch.device(current_platform.device_type):
        return FusedMoEFactory(
            shape.experts,
            shape.top_k,
            shape.hidden,
            shape.intermediate,
            prefix=name,
            **_family_arguments(shape.family) | arguments,
        )


def load(layer: Any, shape: LayerShape, weights: Weights) -> None:
    """Hand a checkpoint to the layer's loader, expert by expert, as its model would."""
    names = (
        "w13_weight",
        "w13_weight_scale",
        "w2_weight",
        "w2_weight_scale",
        "w13_bias",
        "w2_bias",
    )
    for name, tensor in zip(names, weights, strict=True):
        if tensor is None:
            continue
        if name.startswith("w2"):
            shards = {"gpt_oss_w2" if shape.family == "gpt-oss" else "w2": tensor}
        elif shape.family == "gpt-oss":
            shards = {"gpt_oss_w13": torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)}
        else:
            shards = dict(zip(("w1", "w3"), tensor.chunk(2, 1), strict=True))
        parameter = getattr(layer, name)
        for shard, experts in shards.items():
            for expert, values in enumerate(experts):
                parameter.weight_loader(parameter, values, name, shard, expert)


def loaded_layer(shape: LayerShape, weights: Weights, settings: Settings | None) -> LoadedLayer:
    """A layer that is ready to call: ours under `settings`, or the stock one if None."""
    with ExitStack() as stack:
        if settings is not None:
            patch = Patch(partial(Runtime, settings))
            patch.apply()
            stack.callback(patch.undo)
        name = f"{'stock' if settings is None else 'ours'}.layers.0.experts"
        layer = build(name, shape).routed_experts
    load(layer, shape, weights)
    method = layer.quant_method
    method.process_weights_after_loading(layer)

    def bind(call: Routed) -> Callable[[], torch.Tensor]:
        tokens = torch.nn.functional.pad(call.tokens, (0, layer.hidden_size - shape.hidden))
        if method.is_monolithic:
            return partial(layer.forward_monolithic, tokens, call.logits)
        return partial(layer.forward_modular, tokens, call.topk_weights, call.topk_ids)

    kernels = type(method.moe_kernel.fused_experts).__name__
    precision = "" if settings is None else method.claimed.report().precision
    return LoadedLayer(kernels, precision, bind, sum(part.nbytes for part in layer.parameters()))
