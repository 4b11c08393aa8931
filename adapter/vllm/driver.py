"""vLLM behind the Engine protocol. It is imported late, once its environment is set."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dsv41_moe.adapter.engine import (
    ON_A_CPU,
    SELF_CONTAINED,
    Batching,
    Generation,
    LayerShape,
    LoadedLayer,
    Peer,
    Rank,
    Serving,
    Weights,
    WholeModel,
    where_it_runs,
)
from dsv41_moe.adapter.server import as_flags
from dsv41_moe.adapter.settings import Settings, enabled
from dsv41_moe.adapter.status import decode_reports
from dsv41_moe.adapter.vllm.target import QUESTION, VLLM
from dsv41_moe.kernels.plans import Precision

_EVERYWHERE = SELF_CONTAINED | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # greedy decoding need not wait for it to compile
}
_ON_A_CPU = ON_A_CPU | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_HUMMING_INPUTS = {"fp8": ("float8e4m3", "FP8 per token"), "bf16": ("bfloat16", "bf16")}


def engine_arguments(tokens: int, *, gpu: bool, graphs: bool) -> dict[str, Any]:
    """Arguments that start a model quickly, for one request of `tokens` tokens."""
    arguments: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "max_model_len": tokens,
        "max_num_batched_tokens": tokens,
        "max_num_seqs": 1,
        "kv_cache_memory_bytes": 1 << 30 if gpu else max(16 << 20, tokens << 17),
        "gpu_memory_utilization": 0.05,
    }
    if not gpu:
        return arguments | {
            "worker_cls": "dsv41_moe.adapter.vllm.cpu.StandInWorker",
            "enforce_eager": True,
            "compilation_config": {"custom_ops": ["none"]},
        }
    if not graphs:
        return arguments | {"enforce_eager": True}
    return arguments | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


def _run_model(batching: Batching) -> WholeModel:
    from dsv41_moe.adapter.vllm.whole import Whole

    gpu = where_it_runs()["gpu"]
    arguments = engine_arguments(batching.batch_tokens, gpu=gpu, graphs=True) | {
        "model": batching.model,
        "max_model_len": batching.request_tokens,
        "max_num_seqs": batching.requests,
        "language_model_only": True,
        "no_enable_prefix_caching": True,
        "disable_log_stats": True,
    }
    if gpu:  # vLLM's own choice of compilation and graphs, as in a server
        del arguments["compilation_config"]
        arguments["kv_cache_memory_bytes"] = 2 * 10**9
    if batching.dummy_weights:
        arguments["load_format"] = "dummy"
    return Whole([*as_flags(arguments), *batching.flags], batching)


def _humming(precision: Precision) -> Peer:
    dtype, note = _HUMMING_INPUTS[precision]
    inputs = {"VLLM_HUMMING_INPUT_QUANT_CONFIG": f'{{"dtype": "{dtype}"}}'}
    return Peer("humming", "humming", inputs, note)


class Vllm:
    name = VLLM.package
    target = VLLM

    def environment(self, *, gpu: bool) -> dict[str, str]:
        VLLM.folder()
        return _EVERYWHERE | ({} if gpu else _ON_A_CPU)

    def probed_server(self, serving: Serving) -> list[str]:
        arguments = engine_arguments(serving.tokens, gpu=serving.gpu, graphs=serving.graphs) | {
            "tensor_parallel_size": serving.ranks,
            "worker_extension_cls": "dsv41_moe.adapter.vllm.rig.Rig",
            "no_enable_extensible_kv_cache": True,  # a probe reads all of the cache's memory
        }
        if serving.splits_experts:
            arguments["enable_expert_parallel"] = True
        flags = [*as_flags(arguments), *serving.flags]
        return ["vllm.entrypoints.cli.main", "serve", serving.model, *flags]

    def completion(self, prompt: list[int], count: int, salt: str) -> tuple[str, object]:
        greedy = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        streamed = {"stream": True, "return_token_ids": True}
        return "/v1/completions", {"prompt": prompt, "cache_salt": salt, **greedy, **streamed}

    def read_event(self, event: Any, tokens: int) -> tuple[int, str]:
        if "error" in event:
            return tokens, event["error"]["message"]
        return tokens + sum(len(choice["token_ids"]) for choice in event["choices"]), ""

    def peers(self, precision: Precision) -> dict[str, Peer]:
        no_build = {"FLASHINFER_DISABLE_JIT": "1"}
        return {
            "humming": _humming(precision),
            **({"humming-bf16": _humming("bf16")} if precision == "fp8" else {}),
            "flashinfer": Peer("flashinfer_cutlass", "flashinfer", prebuilt_only=no_build),
            "marlin": Peer("marlin"),
        }

    def model_runner(self) -> Callable[[Batching], WholeModel]:
        return _run_model

    def generate(self, model: Path, prompt: Sequence[int], count: int) -> Generation:
        from vllm import LLM, SamplingParams

        arguments = engine_arguments(len(prompt) + count, **where_it_runs())
        engine = LLM(str(model), **arguments)
        try:
            greedy = SamplingParams(
                temperature=0, max_tokens=count, ignore_eos=True, prompt_logprobs=0
            )
            (result,) = engine.generate({"prompt_token_ids": list(prompt)}, greedy, use_tqdm=False)
            scored = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
            reports = decode_reports(*engine.collective_rpc(QUESTION)) if enabled() else []
            return Generation(
                list(result.outputs[0].token_ids),
                [scores[token].logprob for token, scores in scored],
                [report.models[0] for report in reports],
            )
        finally:
            engine.llm_engine.model_executor.shutdown()  # its workers; the rest ends with us

    def single_layers(self, max_tokens: int, rank: Rank) -> AbstractContextManager[object]:
        from dsv41_moe.adapter.vllm import standalone

        return standalone.rank(rank, max_tokens)

    def load_layer(
        self, shape: LayerShape, weights: Weights, settings: Settings | None, backend: str = "auto"
    ) -> LoadedLayer:
        from dsv41_moe.adapter.vllm import standalone

        return standalone.loaded_layer(shape, weights, settings, backend)
