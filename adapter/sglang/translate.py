"""From SGLang's layer and settings to a LayerSpec, or to what stands in its way."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.utils import get_deepep_mode, get_moe_a2a_backend, get_moe_runner_backend

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.layer import LayerSpec, Obstacle, obstacles, refusal
from dsv41_moe.adapter.sglang.formats import POOL_ENTRY, is_mxfp4_scheme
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
    obstacle = obstacles.foreign_format("SGLang", holder, _BACKEND)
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


def _all_to_all() -> Iterator[Obstacle]:
    """Only DeepEP's normal mode hands over rows of bfloat16 with their routes, as we take them."""
    backend, execution = get_moe_a2a_backend().value, context.get_exec()
    if backend == "none":
        return obstacles.modes()
    if backend != "deepep":
        remedy = "drop that flag, pass --moe-a2a-backend deepep --deepep-mode normal"
        return obstacles.modes((True, f"--moe-a2a-backend {backend}", remedy))
    mode, dtype = get_deepep_mode().value, execution.moe.deepep_dispatcher_output_dtype
    overlap = envs.SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO
    drop = "drop that flag"
    return obstacles.modes(
        (mode != "normal", f"--deepep-mode {mode}", "pass --deepep-mode normal"),
        (dtype not in ("auto", "bf16"), f"--deepep-dispatcher-output-dtype {dtype}", drop),
        (execution.overlap.enable_single_batch_overlap, "--enable-single-batch-overlap", drop),
        (overlap.get(), overlap.name, "unset it"),
        (
            not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM,
            "DeepEP and no DeepGEMM, without which SGLang does not combine",
            "install DeepGEMM and leave SGLANG_ENABLE_JIT_DEEPGEMM on",
        ),
    )


def _modes(layer: Any) -> Iterator[Obstacle]:
    execution, parallel, model = context.get_exec(), context.get_parallel(), context.get_model()
    moe, offload, config = execution.moe, execution.offload, layer.moe_runner_config
    flag, named = _named_backend(layer.is_draft)
    backend = get_moe_runner_backend().value
    pdmux = getattr(context.get_disagg(), "enable_pdmux", False)
    drop, off = "drop that flag", "turn it off"
    yield from _all_to_all()
    yield from obstacles.modes(
        (named not in _NAMEABLE, f"{flag} {named}", drop),
        (
            backend not in _ENGINES_CHOICE,
            f"the runner backend {backend}",
            f"pass {flag} {POOL_ENTRY}",
        ),
        (execution.kernel.enable_nvidia_megakernel, "--enable-nvidia-megakernel", drop),
        (moe.kt_weight_path, "KTransformers", "drop --kt-weight-path"),
        (moe.enable_paged_experts, "paged experts", "drop --enable-paged-experts"),
        (moe.elastic_ep_backend, "elastic expert parallelism", "drop --elastic-ep-backend"),
        (parallel.dwdp_size > 1, "distributed weight data parallelism", "drop --dwdp-size"),
        (parallel.attn_cp_size > 1, "prefill context parallelism", off),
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


def _obstacles(layer: Any) -> Iterator[Obstacle]:
    yield from _modes(layer)
    if not _is_gpt_oss(layer):
        yield from obstacles.split_groups(layer.intermediate_size_per_partition, layer.moe_tp_size)
        return
    moe = context.get_exec().moe
    if moe.enable_eplb or moe.ep_num_redundant_experts or moe.init_expert_location != "trivial":
        yield obstacles.mode(
            "expert load balancing, whose placement gpt-oss's loader does not follow",
            "drop --enable-eplb, --ep-num-redundant-experts and --init-expert-location",
        )


def describe(layer: Any) -> LayerSpec:
    """An MXFP4 layer that has no method yet; a refusal if it is set up beyond us."""
    for obstacle in _obstacles(layer):
        raise refusal(name_of(layer), obstacle)
    activation = _activation(layer)
    if isinstance(activation, Obstacle):
        raise refusal(name_of(layer), activation)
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
        activation=activation,
        interleaved=_is_gpt_oss(layer),
        trained_with_fp8=getattr(layer.quant_config, "is_dsv4_fp4_experts", False),
        dtype=layer.params_dtype,
        device=torch.get_default_device(),
        limits=current_limits(layer.is_draft),
        captures_graphs=captures_graphs(),
        from_checkpoint=not all_padding,
    )
