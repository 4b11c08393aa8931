"""From SGLang's layer and settings to a LayerSpec, or to what stands in its way."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend

from dsv41_moe.adapter.layer import LayerSpec, Obstacle, obstacles, refusal
from dsv41_moe.adapter.sglang.formats import POOL_ENTRY
from dsv41_moe.adapter.sglang.limits import captures_graphs, current_limits
from dsv41_moe.kernels.moe import Activation
from dsv41_moe.kernels.plans import GROUP

_BACKEND = "--moe-runner-backend"
_NAMEABLE = ("auto", POOL_ENTRY)
"""We stand in for that entry of the pool, so naming it asks for us."""
_ENGINES_CHOICE = (*_NAMEABLE, "marlin", "triton", "triton_kernel")
"""What SGLang turns `auto` into. Under other backends it builds its layers in another way."""
_CONVERTED_FORMATS = ("sharded_state", "presharded", "remote_instance", "ipc_cache")
"""These load weights as stock kernels have laid them out."""


def name_of(layer: Any) -> str:
    return str(layer.layer_name or layer.layer_id)


def foreign_format(holder: Any) -> Obstacle:
    return obstacles.foreign_format("SGLang", holder, _BACKEND)


def _named_backend(is_draft: bool) -> tuple[str, str]:
    """The flag and the value as the user gave them: the record keeps its raw input."""
    record = context.get_server_args()
    flag, field, settings = _BACKEND, "moe_runner_backend", context.get_exec().moe
    if is_draft and record.speculative_moe_runner_backend is not None:
        flag, field = "--speculative-moe-runner-backend", f"speculative_{field}"
        settings = context.get_spec()
    # A record that 1.0 rebuilds from a resolved one says whether the backend was named.
    named = getattr(settings, f"_{field}_explicitly_set", None)
    return flag, "auto" if named is False else getattr(record, field)


def _modes(layer: Any) -> Iterator[Obstacle]:
    execution, parallel, model = context.get_exec(), context.get_parallel(), context.get_model()
    moe, offload, config = execution.moe, execution.offload, layer.moe_runner_config
    flag, named = _named_backend(layer.is_draft)
    backend, a2a = get_moe_runner_backend().value, get_moe_a2a_backend().value
    pdmux = getattr(context.get_disagg(), "enable_pdmux", False)
    drop, off = "drop that flag", "turn it off"
    return obstacles.modes(
        (named not in _NAMEABLE, f"{flag} {named}", drop),
        (a2a != "none", f"--moe-a2a-backend {a2a}", drop),
        (
            backend not in _ENGINES_CHOICE,
            f"the runner backend {backend}",
            f"pass {flag} {POOL_ENTRY}",
        ),
        (execution.kernel.enable_nvidia_megakernel, "--enable-nvidia-megakernel", drop),
        (moe.kt_weight_path, "KTransformers", "drop --kt-weight-path"),
        (moe.enable_paged_experts, "paged experts", "drop --enable-paged-experts"),
        (moe.enable_eplb, "expert load balancing", "drop --enable-eplb"),
        (moe.elastic_ep_backend, "elastic expert parallelism", "drop --elastic-ep-backend"),
        (parallel.dwdp_size > 1, "distributed weight data parallelism", "drop --dwdp-size"),
        (parallel.attn_dp_size > 1, "data-parallel attention", "run separate replicas"),
        (parallel.attn_cp_size > 1, "prefill context parallelism", off),
        (execution.overlap.enable_two_batch_overlap, "--enable-two-batch-overlap", drop),
        (pdmux, "--enable-pdmux", drop),
        (offload.cpu_offload_gb or offload.offload_group_size > 0, "weight offloading", off),
        (model.load_format in _CONVERTED_FORMATS, f"--load-format {model.load_format}", drop),
        (model.weight_cache_mode != "off", "a weight cache", "drop --weight-cache-mode"),
        (
            getattr(layer.quant_config, "dequant_fp4_to_fp8", False),
            "its experts widened to FP8",
            "unset SGLANG_DSV4_FP4_DEQUANT",
        ),
        (
            config.num_fused_shared_experts,
            "a shared expert among the routed ones",
            "pass --disable-shared-experts-fusion",
        ),
        (config.apply_router_weight_on_input, "routing weights applied to the input", ""),
        (config.no_combine, "experts' outputs that are not summed", ""),
    )


def _is_gpt_oss(layer: Any) -> bool:
    config = layer.moe_runner_config
    own = config.gemm1_alpha is not None and config.gate_up_interleaved and layer.with_bias
    return bool(own and layer.quant_config.get_name() == "mxfp4")


def _obstacles(layer: Any) -> Iterator[Obstacle]:
    config = layer.moe_runner_config
    yield from _modes(layer)
    if config.activation != "silu" or not config.is_gated:
        yield obstacles.activation(config.activation + ("" if config.is_gated else ", ungated"))
    if config.gemm1_beta is not None:
        yield obstacles.OWN_SWIGLU
    if _is_gpt_oss(layer):
        return
    if config.gemm1_alpha is not None:
        yield obstacles.OWN_SWIGLU
    if config.gemm1_clamp_limit is not None:
        yield obstacles.activation("SwiGLU with a limit after the sigmoid")
    yield from obstacles.split_groups(layer.intermediate_size_per_partition, layer.moe_tp_size)


def describe(layer: Any) -> LayerSpec:
    """An MXFP4 layer that has no method yet; a refusal if it is set up beyond us."""
    for obstacle in _obstacles(layer):
        raise refusal(name_of(layer), obstacle)
    config, gpt_oss = layer.moe_runner_config, _is_gpt_oss(layer)
    shard = layer.intermediate_size_per_partition
    padded = shard + -shard % GROUP
    all_padding = padded * layer.moe_tp_rank >= shard * layer.moe_tp_size
    return LayerSpec(
        name=name_of(layer),
        experts=layer.num_local_experts,
        routed_experts=layer.num_experts,
        hidden=layer.hidden_size_unpadded,
        intermediate=padded,
        top_k=layer.top_k,
        activation=Activation(config.gemm1_clamp_limit, config.gemm1_alpha, 1.0)
        if gpt_oss
        else Activation(config.swiglu_limit or None),
        interleaved=gpt_oss,
        trained_with_fp8=getattr(layer.quant_config, "is_dsv4_fp4_experts", False),
        dtype=layer.params_dtype,
        device=torch.get_default_device(),
        limits=current_limits(layer.is_draft),
        captures_graphs=captures_graphs(),
        from_checkpoint=context.get_model().load_format != "dummy" and not all_padding,
    )
