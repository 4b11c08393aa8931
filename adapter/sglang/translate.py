"""From SGLang's layer and settings to a LayerSpec, or to what stands in its way."""

from itertools import chain
from typing import Any

import torch

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.layer import LayerSpec, Obstacle, Shard, obstacles, refusal
from dsv41_moe.adapter.sglang import modes
from dsv41_moe.adapter.sglang.formats import is_mxfp4_scheme
from dsv41_moe.adapter.sglang.limits import captures_graphs, current_limits
from dsv41_moe.kernels.moe import Activation

_EAGER = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"


def name_of(layer: Any) -> str:
    return str(layer.layer_name or layer.layer_id)


def foreign_format(holder: Any) -> Obstacle:
    obstacle = obstacles.foreign_format("SGLang", holder, modes.BACKEND_FLAG)
    if has_class(holder, "quark"):
        found = f"{obstacle.found}, and it reads Quark's only on AMD GPUs"
        return obstacle._replace(found=found, remedy="serve this checkpoint in vLLM")
    if has_class(holder, "online") or has_class(holder, "dynamicquant"):
        found = f"{obstacle.found}, which rounds them as they load"
        return obstacle._replace(found=found, remedy="quantise online in vLLM")
    return obstacle


def is_compressed_mxfp4(config: Any, layer: Any, prefix: str) -> bool:
    """The checkpoint knows the layer as linear ones, and SGLang asks after its first expert's."""
    config._add_fused_moe_to_target_scheme_map()
    names = (f"{prefix}.0.{projection}_proj" for projection in ("gate", "up", "down"))
    return all(is_mxfp4_scheme(config.get_scheme_dict(layer, name)) for name in names)


def _is_gpt_oss(layer: Any) -> bool:
    config = layer.moe_runner_config
    own = config.gemm1_alpha is not None and config.gate_up_interleaved and layer.with_bias
    return bool(own and layer.quant_config.get_name() == "mxfp4")


def _activation(layer: Any) -> Activation | Obstacle:
    """SGLang gives SiTU's two betas in the fields of gpt-oss's alpha and limit."""
    config = layer.moe_runner_config
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if config.activation not in ("silu", "situ") or not config.is_gated:
        return obstacles.activation(config.activation + ("" if config.is_gated else ", ungated"))
    if config.gemm1_beta is not None:
        return obstacles.OWN_SWIGLU
    if config.activation == "situ":
        if alpha is None or config.swiglu_limit:
            return obstacles.activation("SiTU with no beta, or with a limit")
        return Activation.situ(alpha, limit)
    if _is_gpt_oss(layer):
        return Activation(limit, alpha, 1.0)
    if alpha is not None:
        return obstacles.OWN_SWIGLU
    if limit is not None:
        return obstacles.activation("SwiGLU with a limit after the sigmoid")
    return Activation(config.swiglu_limit or None)


def describe(layer: Any) -> LayerSpec:
    """An MXFP4 layer that has no method yet; a refusal if it is set up beyond us."""
    gpt_oss = _is_gpt_oss(layer)
    shard = Shard(layer.intermediate_size_per_partition, layer.moe_tp_rank, layer.moe_tp_size)
    loading = modes.placed_experts() if gpt_oss else shard.split_groups()
    for obstacle in chain(modes.unserved_modes(layer), loading):
        raise refusal(name_of(layer), obstacle)
    activation = _activation(layer)
    if isinstance(activation, Obstacle):
        raise refusal(name_of(layer), activation)
    return LayerSpec(
        name=name_of(layer),
        experts=layer.num_local_experts,
        routed_experts=layer.num_experts,
        hidden=layer.hidden_size_unpadded,
        intermediate=shard.padded,
        top_k=layer.top_k,
        activation=activation,
        interleaved=gpt_oss,
        trained_with_fp8=getattr(layer.quant_config, "is_dsv4_fp4_experts", False),
        dtype=layer.params_dtype,
        device=torch.get_default_device(),
        limits=current_limits(layer.is_draft),
        eager_flags=_EAGER if captures_graphs() else "",
        from_checkpoint=not shard.is_all_padding,
    )
