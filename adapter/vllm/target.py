"""The parts of vLLM that a pin covers."""

from dsv41_moe.adapter.drift.target import Target

_MOE = "vllm.model_executor.layers.fused_moe"
_DISPATCH = f"{_MOE}.prepare_finalize"
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_COMPRESSED = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_LOADER = "vllm.model_executor.model_loader"
CORE = "vllm.v1.engine.core"
ASYNC_LLM = "vllm.v1.engine.async_llm"
LLM_ENGINE = "vllm.v1.engine.llm_engine"
LAUNCHER = "vllm.entrypoints.launchers.launcher"
ACTORS = "vllm.v1.engine.utils"
QUESTION = "dsv41_moe_reports"
"""The remote call with which a front end asks the core for the ranks' reports."""
WATCHED = "dsv41_moe_watched"
"""Marks a worker whose core reads its fault word."""
_DEEPSEEK_MODEL = (
    "DeepseekV4MoE",
    "DeepseekV4Model.load_weights",
    "DeepseekV4Model.get_expert_mapping",
)

_SYMBOLS = {
    # The layer, its loader and the order of its shards
    f"{_MOE}.routed_experts": ("RoutedExperts", "_index_expert_mapping"),
    f"{_MOE}.layer": (
        "FusedMoEFactory",
        "make_parallel_config",
        "determine_expert_counts",
        "fused_moe_make_expert_params_mapping",
    ),
    f"{_MOE}.config": ("FusedMoEConfig", "FusedMoEParallelConfig", "mxfp4_w4a16_moe_quant_config"),
    f"{_MOE}.expert_map_manager": ("ExpertMapManager", "determine_expert_map"),
    # The methods that ours inherit from
    f"{_MOE}.fused_moe_method_base": ("FusedMoEMethodBase",),
    f"{_QUANTIZATION}.base_config": ("resolve_quant_method",),
    f"{_QUANTIZATION}.mxfp4": (
        "Mxfp4Config",
        "GptOssMxfp4Config",
        "Mxfp4MoEMethod",
        "GptOssMxfp4MoEMethod",
    ),
    f"{_COMPRESSED}_w4a4_mxfp4": ("CompressedTensorsW4A4Mxfp4MoEMethod",),
    f"{_COMPRESSED}_w4a8_mxfp4": ("CompressedTensorsW4A8Mxfp4MoEMethod",),
    f"{_QUANTIZATION}.inc.schemes.inc_mxfp4_moe": ("INCMxfp4MoEMethod",),
    f"{_QUANTIZATION}.quark.quark_moe": ("QuarkOCP_MX_MoEMethod", "QuarkMoEMethod.__init__"),
    f"{_QUANTIZATION}.online.mxfp4": ("Mxfp4OnlineMoEMethod", "_quantize_mxfp4_moe_weight"),
    f"{_QUANTIZATION}.online.moe_base": ("OnlineMoEMethodBase",),
    f"{_QUANTIZATION}.online.requantization": ("OnlineRequantizationMixin",),
    f"{_QUANTIZATION}.online.loading": ("checkpoint_method", "quantize_on_load", "_load_quantized"),
    "vllm.config.quantization": ("user_activation_override",),
    f"{_MOE}.activation": ("apply_moe_activation",),
    # From the runner's call down to our kernels
    f"{_MOE}.runner.moe_runner": ("MoERunner", "_moe_forward", "_moe_forward_shared"),
    f"{_MOE}.runner.shared_experts": ("SharedExperts",),
    f"{_MOE}.modular_kernel": (
        "FusedMoEActivationFormat",
        "FusedMoEExperts",
        "FusedMoEExpertsModular",
        "FusedMoEKernelModularImpl",
        "FusedMoEKernel",
    ),
    f"{_DISPATCH}.no_dp_ep": ("MoEPrepareAndFinalizeNoDPEPModular",),
    f"{_MOE}.topk_weight_and_reduce": ("TopKWeightAndReduceNoOP",),
    # How tokens reach a layer from other ranks, and from overlapped micro-batches
    f"{_MOE}.all2all_utils": (
        "maybe_make_prepare_finalize",
        "maybe_roundup_layer_hidden_size",
        "flashinfer_one_sided_dispatch_layout",
    ),
    f"{_DISPATCH}.naive_dp_ep": ("MoEPrepareAndFinalizeNaiveDPEPModular",),
    f"{_DISPATCH}.deepep_ht": ("DeepEPHTPrepareAndFinalize",),
    f"{_DISPATCH}.deepep_v2": ("DeepEPV2PrepareAndFinalize", "_globalize_recv_topk_idx_kernel"),
    f"{_DISPATCH}.flashinfer_nvlink_one_sided": ("FlashInferNVLinkOneSidedPrepareAndFinalize",),
    f"{_DISPATCH}.flashinfer_nvlink_two_sided": (
        "FlashInferNVLinkTwoSidedPrepareAndFinalize",
        "flashinfer_alltoall_dispatch",
    ),
    "vllm.distributed.device_communicators.all2all": (
        "FlashInferNVLinkOneSidedManager",
        "FlashInferNVLinkTwoSidedManager",
    ),
    "vllm.config.parallel": ("ParallelConfig.num_ubatches",),
    "vllm.v1.worker.ubatching": ("dbo_current_ubatch_id",),
    # Loading and reloading a model, and sleep
    f"{_LOADER}.base_loader": ("BaseModelLoader.create_model", "BaseModelLoader.load_model"),
    f"{_LOADER}.utils": ("process_weights_after_loading",),
    f"{_LOADER}.weight_utils": ("finalize_model_weights", "remap_moe_expert_weights"),
    f"{_LOADER}.reload.lifecycle": ("start_reload", "finish_reload"),
    f"{_LOADER}.reload.direct": (
        "begin_direct_reload",
        "finish_direct_reload",
        "_checkpoint_views",
    ),
    f"{_LOADER}.reload.layerwise": (
        "get_layerwise_info",
        "make_online_process_loader",
        "initialize_layerwise_reload",
        "finalize_layerwise_reload",
        "finalize_layerwise_processing",
        "_layerwise_process",
        "_process_loaded_layer",
        "_copy_and_restore_kernel_tensors",
    ),
    f"{_LOADER}.reload.meta": ("materialize_layer",),
    f"{_LOADER}.reload.inplace": ("reload_weights", "reload_weights_from_iterator"),
    "vllm.model_executor.utils": ("replace_parameter", "kernel_parameters"),
    "vllm.v1.worker.gpu_worker": ("Worker.sleep", "Worker._discardable_parameters"),
    # The models' own loaders
    "vllm.model_executor.models.gpt_oss": (
        "GptOssRoutedExperts",
        "MLPBlock",
        "GptOssModel.load_weights",
        "GptOssModel._load_weights_mxfp4",
        "GptOssModel._load_weights_quark",
        "GptOssForCausalLM",
    ),
    "vllm.model_executor.models.mimo_v2": ("MiMoV2MoE", "MiMoV2Model.load_weights"),
    "vllm.models.kimi_k3.nvidia.model": ("KimiMoE", "KimiLinearModel.load_weights"),
    "vllm.models.kimi_k3.nvidia.latent_moe_runner": ("LatentMoERunner",),
    "vllm.models.deepseek_v4.quant_config": ("DeepseekV4FP8Config",),
    "vllm.models.deepseek_v4.nvidia.model": _DEEPSEEK_MODEL,
    "vllm.models.deepseek_v4.nvidia.dspark": ("DSparkDeepseekV4ForCausalLM.load_weights",),
    "vllm.models.deepseek_v4.nvidia.mtp": ("DeepSeekV4MTP.load_weights",),
    "vllm.models.deepseek_v41.quant_config": ("DeepseekV4FP8Config", "_mxfp4_moe_method"),
    "vllm.models.deepseek_v41.nvidia.quantization": ("MarlinMxfp4MoEMethod",),
    "vllm.models.deepseek_v41.nvidia.model": _DEEPSEEK_MODEL,
    "vllm.models.deepseek_v41.nvidia.dspark": ("DSparkDeepseekV4ForCausalLM.load_weights",),
    # The compile cache's key, and the sizes of CUDA graphs
    "vllm.config.vllm": (
        "VllmConfig.compile_factors",
        "VllmConfig.uniform_decode_query_len",
        "VllmConfig.get_decode_cudagraph_query_lens",
        "VllmConfig.get_draft_decode_cudagraph_request_sizes",
        "VllmConfig.get_varlen_decode_cudagraph_token_sizes",
        "VllmConfig._set_cudagraph_sizes",
        "VllmConfig._split_cudagraph_capture_sizes",
    ),
    "vllm.config.compilation": (
        "decode_cudagraph_capture_shapes",
        "decode_cudagraph_capture_max_tokens",
    ),
    "vllm.compilation.backends": ("set_model_tag",),
    "vllm.v1.worker.gpu.cudagraph_utils": ("CudaGraphManager._init_candidates",),
    "vllm.plugins": ("load_general_plugins",),
    # From a step's result to its client, and the server's metrics, health and exit
    "vllm.v1.worker.worker_base": (
        "WorkerWrapperBase.init_device",
        "WorkerWrapperBase.initialize_from_config",
    ),
    CORE: (
        "EngineCore.__init__",
        "EngineCore._initialize_kv_caches",
        "EngineCore.step",
        "EngineCore.step_with_batch_queue",
        "EngineCore._process_aborts_queue",
        "EngineCore.collective_rpc",
        "EngineCoreProc.__init__",
    ),
    "vllm.v1.engine.core_client": ("BackgroundResources",),
    ASYNC_LLM: ("AsyncLLM.get_supported_tasks", "AsyncLLM.generate", "AsyncLLM.check_health"),
    LLM_ENGINE: ("LLMEngine.get_supported_tasks", "LLMEngine.step"),
    "vllm.v1.engine.output_processor": ("OutputProcessor.propagate_error",),
    LAUNCHER: ("NoSignalServer.shutdown", "serve_http"),
    "vllm.entrypoints.serve.instrumentator.metrics": ("attach_router",),
    # The ranks of all hosts and engines, and the variables of those that Ray starts
    "vllm.distributed.parallel_state": ("init_distributed_environment",),
    ACTORS: ("CoreEngineActorManager.__init__",),
    "vllm.ray.ray_env": ("get_env_vars_to_copy",),
}


VLLM = Target(
    "vllm",
    "vLLM",
    "VLLM_PLUGINS",
    _SYMBOLS,
    "dsv41_moe.adapter.vllm.hooks:hooks",
    {
        "dsv41_moe.adapter.vllm.core:hooks": (CORE,),
        "dsv41_moe.adapter.vllm.front:hooks": (ASYNC_LLM, LLM_ENGINE, LAUNCHER),
        "dsv41_moe.adapter.vllm.actors:hooks": (ACTORS,),
    },
)
