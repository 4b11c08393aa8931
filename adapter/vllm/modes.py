"""The ways of setting vLLM up under which a layer cannot be ours."""

from collections.abc import Iterator
from typing import Any

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.layer import Obstacle, obstacles


def unserved_modes(layer: Any, config: Any) -> Iterator[Obstacle]:
    moe = layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    offloads = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    return obstacles.modes(
        (moe.moe_backend != "auto", f"--moe-backend {moe.moe_backend}", "drop that flag"),
        (config.kernel_config.monokernel, "latency-specialised decode", "drop --monokernel"),
        (moe.is_lora_enabled, "LoRA on experts", "leave them out of --lora-target-modules"),
        (parallel.pcp_size > 1, "prefill context parallelism", "turn it off"),
        (config.parallel_config.enable_elastic_ep, "elastic scaling", "drop --enable-elastic-ep"),
        (
            parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels,
            f"--all2all-backend {parallel.all2all_backend}",
            "drop that flag",
        ),
        (parallel.enable_eplb, "expert load balancing", "drop --enable-eplb"),
        (config.parallel_config.use_ubatching, "overlapped micro-batches", "drop --enable-dbo"),
        (offloads, "weight offloading", "turn it off"),
        (has_class(layer, "substituted"), "expert substitution", ""),
        (layer.apply_router_weight_on_input, "routing weights applied to the input", ""),
    )
