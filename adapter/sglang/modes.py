"""The ways of setting SGLang up under which a layer cannot be ours."""

from collections.abc import Iterator
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.utils import get_deepep_mode, get_moe_a2a_backend, get_moe_runner_backend

from dsv41_moe.adapter.layer import Obstacle, obstacles
from dsv41_moe.adapter.sglang.formats import POOL_ENTRY

BACKEND_FLAG = "--moe-runner-backend"
_NAMEABLE = ("auto", POOL_ENTRY)
"""We stand in for that entry of the pool, so naming it asks for us."""
_ENGINES_CHOICE = (*_NAMEABLE, "marlin", "triton", "triton_kernel")
"""What SGLang turns `auto` into. Under other backends it builds its layers in another way."""
_OTHER_LOADERS = ("sharded_state", "presharded", "remote_instance", "ipc_cache", "layered")
"""These load weights as stock kernels have laid them out, or build a layer with no device."""
_DROP = "drop that flag"


def _named_backend(is_draft: bool) -> tuple[str, str]:
    """The flag and the value as the user gave them: the record keeps its raw input."""
    record = context.get_server_args()
    flag, field, settings = BACKEND_FLAG, "moe_runner_backend", context.get_exec().moe
    if is_draft and record.speculative_moe_runner_backend is not None:
        flag, field = "--speculative-moe-runner-backend", f"speculative_{field}"
        settings = context.get_spec()
    # A record that 1.0 rebuilds from a resolved one says whether the backend was named.
    named = getattr(settings, f"_{field}_explicitly_set", None)
    return flag, "auto" if named is False else getattr(record, field)


def _all_to_all(backend: str) -> Iterator[Obstacle]:
    """Only DeepEP's normal mode hands over rows of bfloat16 with their routes, as we take them."""
    execution = context.get_exec()
    if backend != "deepep":
        remedy = "drop that flag, pass --moe-a2a-backend deepep --deepep-mode normal"
        yield obstacles.mode(f"--moe-a2a-backend {backend}", remedy)
        return
    mode, dtype = get_deepep_mode().value, execution.moe.deepep_dispatcher_output_dtype
    overlap = envs.SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO
    yield from obstacles.modes(
        (mode != "normal", f"--deepep-mode {mode}", "pass --deepep-mode normal"),
        (dtype not in ("auto", "bf16"), f"--deepep-dispatcher-output-dtype {dtype}", _DROP),
        (execution.overlap.enable_single_batch_overlap, "--enable-single-batch-overlap", _DROP),
        (overlap.get(), overlap.name, "unset it"),
        (
            not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM,
            "DeepEP and no DeepGEMM, without which SGLang does not combine",
            "install DeepGEMM and leave SGLANG_ENABLE_JIT_DEEPGEMM on",
        ),
    )


def unserved_modes(layer: Any) -> Iterator[Obstacle]:
    execution, parallel, model = context.get_exec(), context.get_parallel(), context.get_model()
    moe, offload, config = execution.moe, execution.offload, layer.moe_runner_config
    kernel = execution.kernel
    flag, named = _named_backend(layer.is_draft)
    backend = get_moe_runner_backend().value
    pdmux = getattr(context.get_disagg(), "enable_pdmux", False)
    if (all_to_all := get_moe_a2a_backend().value) != "none":
        yield from _all_to_all(all_to_all)
    yield from obstacles.modes(
        (named not in _NAMEABLE, f"{flag} {named}", _DROP),
        (
            backend not in _ENGINES_CHOICE,
            f"the runner backend {backend}",
            f"pass {flag} {POOL_ENTRY}",
        ),
        (getattr(kernel, "enable_megakernel", False), "--enable-megakernel", _DROP),
        (getattr(kernel, "enable_nvidia_megakernel", False), "--enable-nvidia-megakernel", _DROP),
        (moe.kt_weight_path, "KTransformers", "drop --kt-weight-path"),
        (moe.enable_paged_experts, "paged experts", "drop --enable-paged-experts"),
        (moe.elastic_ep_backend, "elastic expert parallelism", "drop --elastic-ep-backend"),
        (parallel.dwdp_size > 1, "distributed weight data parallelism", "drop --dwdp-size"),
        (
            parallel.attn_cp_size > 1,
            "prefill context parallelism",
            "drop --enable-prefill-cp and --attn-cp-size",
        ),
        (pdmux, "--enable-pdmux", _DROP),
        (
            offload.cpu_offload_gb or offload.offload_group_size > 0,
            "weight offloading",
            "drop --cpu-offload-gb and --offload-group-size",
        ),
        (
            model.load_format in _OTHER_LOADERS,
            f"--load-format {model.load_format}",
            obstacles.FROM_CHECKPOINT,
        ),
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


def placed_experts() -> Iterator[Obstacle]:
    """For gpt-oss."""
    moe = context.get_exec().moe
    if moe.enable_eplb or moe.ep_num_redundant_experts or moe.init_expert_location != "trivial":
        yield obstacles.mode(
            "expert load balancing, whose placement gpt-oss's loader does not follow",
            "drop --enable-eplb, --ep-num-redundant-experts and --init-expert-location",
        )
