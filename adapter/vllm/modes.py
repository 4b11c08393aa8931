"""The ways of setting vLLM up: those under which a layer cannot be ours, and what others change."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_roundup_layer_hidden_size

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.layer import LayerSpec, Obstacle, obstacles
from dsv41_moe.adapter.planning import Gather

BACKENDS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    "flashinfer_all2allv",
)
"""Those that deliver a bf16 row for each token, with the ids of all ranks' experts or -1, and take
back its weighted sum. The others batch or group rows by expert, or leave dispatch to kernels."""
_OTHER_BACKEND = f"pass --all2all-backend with one of {', '.join(BACKENDS)}"
_CONVERTED_FORMATS = (
    "sharded_state",
    "runai_streamer_sharded",
    "ipc_cache",
    "model_share",
    "modelexpress",
)
"""These load weights as another server's kernels have laid them out, which can be in a checkpoint's
shapes."""


def unserved_modes(layer: Any, config: Any) -> Iterator[Obstacle]:
    moe = layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    offloads = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    backend, load_format = parallel.all2all_backend, config.load_config.load_format
    dispatches = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    expands = parallel.use_deepep_v2_kernels and getattr(
        config.kernel_config, "deepep_v2_do_expand", False
    )
    return obstacles.modes(
        (moe.moe_backend != "auto", f"--moe-backend {moe.moe_backend}", "drop that flag"),
        (
            config.kernel_config.monokernel,
            "latency-specialised decode",
            "drop --monokernel and any decode_backend in --additional-config",
        ),
        (
            moe.is_lora_enabled,
            "LoRA on experts",
            "drop --enable-lora, from vLLM 0.36 on pass --lora-target-modules without `experts`",
        ),
        (
            parallel.pcp_size > 1,
            "prefill context parallelism",
            "drop --prefill-context-parallel-size",
        ),
        (config.parallel_config.enable_elastic_ep, "elastic scaling", "drop --enable-elastic-ep"),
        (dispatches and backend not in BACKENDS, f"--all2all-backend {backend}", _OTHER_BACKEND),
        (
            expands,
            "DeepEP's rows grouped by expert",
            "drop deepep_v2_do_expand from --kernel-config",
        ),
        (offloads, "weight offloading", "drop --cpu-offload-gb and --offload-group-size"),
        (
            load_format in _CONVERTED_FORMATS,
            f"--load-format {load_format}",
            obstacles.FROM_CHECKPOINT,
        ),
        (has_class(layer, "substituted"), "expert substitution", ""),
        (layer.apply_router_weight_on_input, "routing weights applied to the input", ""),
    )


def as_dispatched(spec: LayerSpec, moe: Any) -> LayerSpec:
    """The layer as its backend feeds it: with other ranks' rows, which it may pad and widen."""
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        gather = Gather(parallel.ep_size, parallel.sp_size, parallel.use_deepep_v2_kernels)
    else:
        shares = parallel.sp_size if moves_tokens(moe) else 1
        gather = Gather(parallel.dp_size * shares, shares)
    hidden = maybe_roundup_layer_hidden_size(spec.hidden, spec.dtype, parallel)
    return replace(spec, hidden=hidden, limits=replace(spec.limits, gather=gather))


def moves_tokens(moe: Any) -> bool:
    return bool(moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels)
