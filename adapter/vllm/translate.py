"""From vLLM's layer, method and configuration to a LayerSpec, or to what stands in its way."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

from dsv41_moe.adapter.layer import LayerSpec, Obstacle, obstacles, refusal
from dsv41_moe.adapter.vllm.limits import current_limits
from dsv41_moe.adapter.vllm.modes import unserved_modes
from dsv41_moe.kernels.moe import Activation
from dsv41_moe.kernels.plans import GROUP

_GPT_OSS = Activation(limit=7.0, alpha=1.702, up_offset=1.0)
# DeepSeek V4.1's subclass on Hopper differs only in how it pads, and we do not pad.
_TAKEN = {"GptOssMxfp4MoEMethod", "Mxfp4MoEMethod", "MarlinMxfp4MoEMethod"}


def foreign_format(holder: Any) -> Obstacle:
    return obstacles.foreign_format("vLLM", holder, "--moe-backend")


def _obstacles(layer: Any, method: Any, config: Any) -> Iterator[Obstacle]:
    moe = layer.moe_config
    if type(method).__name__ not in _TAKEN:
        yield foreign_format(method)
    yield from unserved_modes(layer, config)
    gpt_oss = isinstance(method, GptOssMxfp4MoEMethod)
    if moe.activation.value != ("swigluoai" if gpt_oss else "silu"):
        yield obstacles.activation(moe.activation.value)
    if moe.swiglu_alpha not in (None, 1) or moe.swiglu_beta not in (None, 0):
        yield obstacles.OWN_SWIGLU
    if not gpt_oss:
        yield from obstacles.split_groups(moe.intermediate_size_per_partition, moe.tp_size)


def describe(layer: Any, method: Any) -> LayerSpec:
    """The layer for which vLLM chose the MXFP4 `method`; a refusal if it is set up beyond us."""
    config, moe = get_current_vllm_config(), layer.moe_config
    for obstacle in _obstacles(layer, method, config):
        raise refusal(layer.layer_name, obstacle)
    gpt_oss = isinstance(method, GptOssMxfp4MoEMethod)
    trained_with = getattr(method, "activation_key", None) or moe.qat_activation_key
    intermediate = moe.intermediate_size_per_partition
    padded = intermediate + -intermediate % GROUP
    return LayerSpec(
        name=layer.layer_name,
        experts=moe.num_local_experts,
        routed_experts=moe.num_experts,
        hidden=moe.hidden_dim,
        intermediate=padded,
        top_k=moe.experts_per_token,
        activation=_GPT_OSS if gpt_oss else Activation(moe.swiglu_limit or None),
        interleaved=gpt_oss,
        trained_with_fp8=trained_with is not None and trained_with.dtype == torch.float8_e4m3fn,
        dtype=moe.in_dtype,
        device=torch.device(moe.device),
        limits=current_limits(config),
        captures_graphs=config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE,
        from_checkpoint=padded * moe.tp_rank < intermediate * moe.tp_size,  # or it is all padding
    )
