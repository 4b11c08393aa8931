"""The parts of SGLang that a pin covers."""

from dsv41_moe.adapter.drift.target import Target

_MOE = "sglang.srt.layers.moe"
_MODELS = "sglang.srt.models"
_EXECUTOR = "sglang.srt.model_executor"
LAYER = f"{_MOE}.fused_moe_triton.layer"
POOL = f"{_MOE}.moe_runner.base"
QUANTIZATION = "sglang.srt.layers.quantization"
RUNNER = f"{_EXECUTOR}.model_runner"
SCHEDULER = "sglang.srt.managers.scheduler"
STREAMER = "sglang.srt.managers.scheduler_components.output_streamer"
TOKENIZER = "sglang.srt.managers.tokenizer_manager"
ACTORS = "sglang.srt.ray.scheduler_actor"

_SYMBOLS = {
    # The layer, its loader and the order of its shards
    LAYER: ("FusedMoE", "create_moe_dispatcher", "_fuses_routed_scaling_factor_in_topk"),
    f"{_MOE}.ep_moe.layer": ("get_moe_impl_class", "DeepEPMoE"),
    # The choice of a method
    f"{QUANTIZATION}.base_config": ("QuantizeMethodBase", "FusedMoEMethodBase"),
    f"{QUANTIZATION}.fp8": ("Fp8Config",),
    f"{QUANTIZATION}.mxfp4": ("Mxfp4Config",),
    f"{QUANTIZATION}.compressed_tensors.compressed_tensors": (
        "CompressedTensorsConfig.get_quant_method",
        "CompressedTensorsConfig.get_scheme_dict",
        "CompressedTensorsConfig._add_fused_moe_to_target_scheme_map",
    ),
    f"{QUANTIZATION}.utils": ("is_layer_skipped",),
    f"{_MOE}.utils": (
        "RegisteredMoeRunnerBackend",
        "initialize_moe_config",
        "get_moe_runner_backend",
        "get_moe_a2a_backend",
        "get_deepep_mode",
        "get_deepep_output_dtype",
        "get_local_expert_weights",
    ),
    # From the router down to our kernels, and the routed scale on the way back
    f"{_MOE}.topk": ("TopK.bind_runner_backend", "TopK.forward_cuda"),
    f"{_MOE}.token_dispatcher.standard": (
        "StandardDispatcher",
        "StandardDispatchOutput",
        "StandardCombineInput",
    ),
    f"{_MOE}.token_dispatcher.deepep": (
        "DeepEPDispatcher",
        "DeepEPNormalDispatchOutput",
        "DeepEPNormalCombineInput",
        "_DeepEPDispatcherImplNormal",
    ),
    f"{_MOE}.token_dispatcher.staged": ("StagedDispatcher",),
    "sglang.srt.batch_overlap.operations": ("execute_overlapped_operations",),
    f"{_MOE}.moe_runner.runner": ("MoeRunner", "register_moe_runner_core"),
    POOL: ("MoeRunnerConfig", "DispatchMoeRunnerCore", "FusedOpPool"),
    f"{QUANTIZATION}.mxfp4_flashinfer_trtllm_moe": ("maybe_fuse_routed_scale_and_shared_add",),
    "sglang.srt.lora.layers": ("FusedMoEWithLoRA.__init__",),
    # Loading, updating, moving and releasing weights
    "sglang.srt.model_loader.loader": (
        "_get_quantization_config",
        "DefaultModelLoader.postprocess_weights",
        "DefaultModelLoader.restore_weights_before_loading",
        "DummyModelLoader.load_model",
        "DummyModelLoader._process_dummy_weights",
    ),
    RUNNER: (
        "ModelRunner.load_model",
        "ModelRunner.maybe_precompile_model_kernels_after_loading",
        "ModelRunner.decode_num_tokens_per_req",
    ),
    f"{_EXECUTOR}.model_runner_components.weight_updater": (
        "WeightUpdater.update_weights_from_disk",
        "WeightUpdater.update_weights_from_tensor",
        "WeightUpdater.begin_weight_update",
        "WeightUpdater.end_weight_update",
    ),
    f"{_EXECUTOR}.model_runner_components.load_model_utils": ("load_model_with_memory_saver",),
    "sglang.srt.utils.torch_memory_saver_adapter": ("_TorchMemorySaverAdapterReal.resume",),
    "sglang.srt.eplb.expert_location_updater": (
        "_update_expert_weights_raw",
        "update_expert_weights_single_layer",
    ),
    "sglang.srt.eplb.flash_rebalance": ("try_flash_rebalance", "_expand_components"),
    # The models' own blocks and loaders
    f"{_MODELS}.gpt_oss": ("GptOssSparseMoeBlock", "GptOssForCausalLM._load_mxfp4_experts_weights"),
    f"{_MODELS}.deepseek_v2": (
        "MoEOutput",
        "DeepseekV2MoE.__init__",
        "DeepseekV2MoE.forward",
        "DeepseekV2MoE.forward_normal",
        "DeepseekV2MoE.forward_normal_dual_stream",
        "DeepseekV2MoE.forward_deepep",
        "DeepseekV2MoE.op_experts",
        "DeepseekV2MoE.op_output",
    ),
    f"{_MODELS}.kimi_k3": ("KimiK3MoE", "KimiK3LinearForCausalLM.load_weights"),
    f"{_MODELS}.mimo_v2": ("MiMoV2MoE", "MiMoV2ForCausalLM.load_weights"),
    f"{_MODELS}.deepseek_v4": ("DeepseekV4ForCausalLM.load_weights",),
    f"{_MODELS}.deepseek_v4_dspark": ("DeepseekV4ForCausalLMDSpark.load_weights",),
    # The sizes of batches and of CUDA graphs
    "sglang.srt.runtime_context": ("max_prefill_buffer_tokens",),
    f"{_EXECUTOR}.runner.base_cuda_graph_runner": ("get_batch_sizes_to_capture",),
    "sglang.srt.speculative.spec_utils": ("resolve_num_tokens_per_req",),
    "sglang.srt.plugins": ("load_plugins", "load_plugins_by_group"),
    # From a step's result to its client, and the server's health and exit
    SCHEDULER: (
        "Scheduler.get_init_info",
        "Scheduler.get_internal_state",
        "Scheduler.event_loop_normal",
        "Scheduler.event_loop_overlap",
        "Scheduler.run_batch",
        "Scheduler.process_batch_result",
        "run_scheduler_process",
    ),
    STREAMER: ("SchedulerOutputStreamer.stream_output",),
    TOKENIZER: (
        "TokenizerManager.generate_request",
        "TokenizerManager.abort_request",
        "TokenizerManager._handle_abort_req",
        "SignalHandler.running_phase_sigquit_handler",
    ),
    "sglang.srt.managers.tokenizer_control_mixin": ("TokenizerControlMixin.get_internal_state",),
    "sglang.srt.entrypoints.http_server": ("health_generate",),
    # Pipeline stages, the ranks that send tokens, and the schedulers that Ray starts
    "sglang.srt.managers.scheduler_pp_mixin": ("SchedulerPPMixin.event_loop_pp",),
    "sglang.srt.managers.scheduler_components.ipc_channels": ("SchedulerIpcChannels.create",),
    ACTORS: ("SchedulerActor",),
    "sglang.srt.ray.engine": ("_create_scheduler_actor",),
}

SGLANG = Target(
    "sglang",
    "SGLang",
    "SGLANG_PLUGINS",
    _SYMBOLS,
    "dsv41_moe.adapter.sglang.hooks:hooks",
    {
        "dsv41_moe.adapter.sglang.steps:hooks": (SCHEDULER, STREAMER),
        "dsv41_moe.adapter.sglang.front:hooks": (TOKENIZER,),
        "dsv41_moe.adapter.sglang.actors:hooks": (ACTORS,),
    },
    empty_list_allows_all=True,
)
