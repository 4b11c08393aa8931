"""From vLLM's layer, method and configuration to a LayerSpec, or to what stands in its way."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.config.quantization import user_activation_override

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.layer import LayerSpec, Obstacle, Shard, obstacles, refusal
from dsv41_moe.adapter.vllm.defaults import DEFAULTS
from dsv41_moe.adapter.vllm.formats import format_of
from dsv41_moe.adapter.vllm.limits import current_limits
from dsv41_moe.adapter.vllm.modes import unserved_modes
from dsv41_moe.kernels.moe import Activation

_GPT_OSS = Activation(limit=7.0, alpha=1.702, up_offset=1.0)
_FUSED = Obstacle(
    "a shared expert is fused among its routed ones",
    "routed experts alone",
    "unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS",
)


def foreign_format(holder: Any) -> Obstacle:
    return obstacles.foreign_format("vLLM", holder, "--moe-backend")


def _is_gpt_oss(layer: Any, method: Any) -> bool:
    """Its gate and up rows take turns, and its loaders split them by whole groups."""
    return format_of(method) == "gpt-oss" or has_class(layer, "gptoss")


def _activation(moe: Any, gpt_oss: bool) -> Activation | Obstacle:
    limit, alpha, offset = moe.swiglu_limit or None, moe.swiglu_alpha, moe.swiglu_beta or 0.0
    match moe.activation.value, gpt_oss:
        case "swigluoai_uninterleave", False:
            return Activation(limit, 1.0 if alpha is None else alpha, offset)
        case _ if alpha not in (None, 1) or offset:  # only some of vLLM's kernels would heed them
            return obstacles.OWN_SWIGLU
        case "swigluoai", True:
            return _GPT_OSS
        case "silu", False:
            return Activation(limit)
        case "situ", False if moe.activation_situ_beta:
            linear_beta = max(moe.activation_situ_linear_beta or 0, 0)
            return Activation.situ(moe.activation_situ_beta, linear_beta or None)
    return obstacles.activation(moe.activation.value)


def _shard(moe: Any) -> Shard:
    """Kimi K3 widens narrow shards for the stock kernels, and we do without that."""
    return Shard(moe.intermediate_size_per_partition_unpadded, moe.tp_rank, moe.tp_size)


def _obstacles(layer: Any, method: Any, config: Any) -> Iterator[Obstacle]:
    moe, kind = layer.moe_config, format_of(method)
    if kind is None:
        yield foreign_format(method)
        return
    yield from unserved_modes(layer, config)
    if layer.expert_map_manager.num_fused_shared_experts:
        yield _FUSED
    model = config.model_config.hf_config.model_type if config.model_config else ""
    if reason := DEFAULTS.unserved(model, kind, moe.moe_parallel_config.use_ep):
        yield Obstacle(*reason)
    if kind != "online" and not _is_gpt_oss(layer, method):  # bf16 can be split anywhere
        yield from _shard(moe).split_groups()


def _asks_for_fp8(method: Any, moe: Any, config: Any) -> bool:
    """Of activations. Where the checkpoint asks for fewer bits, we keep all of bf16's."""
    key, overridden = user_activation_override("moe", config)
    if not overridden:
        key = (
            getattr(method, "activation_key", None)
            or getattr(method, "activation_quant_key", None)
            or moe.qat_activation_key
        )
    return key is not None and key.dtype == torch.float8_e4m3fn


def describe(layer: Any, method: Any) -> LayerSpec:
    """The layer for which vLLM chose the MXFP4 `method`; a refusal if it is set up beyond us."""
    config, moe = get_current_vllm_config(), layer.moe_config
    for obstacle in _obstacles(layer, method, config):
        raise refusal(layer.layer_name, obstacle)
    gpt_oss = _is_gpt_oss(layer, method)
    if isinstance(activation := _activation(moe, gpt_oss), Obstacle):
        raise refusal(layer.layer_name, activation)
    shard, eager = _shard(moe), config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
    return LayerSpec(
        name=layer.layer_name,
        experts=moe.num_local_experts,
        routed_experts=moe.num_experts,
        hidden=moe.hidden_dim,
        intermediate=shard.padded,
        top_k=moe.experts_per_token,
        activation=activation,
        interleaved=gpt_oss,
        trained_with_fp8=_asks_for_fp8(method, moe, config),
        dtype=moe.in_dtype,
        device=torch.device(moe.device),
        limits=current_limits(config),
        eager_flags="" if eager else "--enforce-eager",
        from_checkpoint=not shard.is_all_padding,
    )
