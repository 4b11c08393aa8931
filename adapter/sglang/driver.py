"""SGLang behind the Engine protocol. It is imported late, once its environment is set."""

import os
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
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.sglang.target import SGLANG
from dsv41_moe.kernels.plans import Precision
from dsv41_moe.kernels.refusal import Refusal

_EVERYWHERE = SELF_CONTAINED | {"SGLANG_HOST_IP": "127.0.0.1"}
_ON_A_CPU = ON_A_CPU | {
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # with no NCCL to load, ranks use Gloo
    # With no device to dump, these would only hold a failed server up, by as much as 65 s.
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
}
_SPARE_TOKENS = 64
"""SGLang keeps some of a context and of the cache for itself."""


def engine_arguments(tokens: int, *, gpu: bool, graphs: bool) -> dict[str, Any]:
    """Arguments that start a model quickly, for one request of `tokens` tokens."""
    arguments: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "context_length": tokens + _SPARE_TOKENS,
        "max_total_tokens": 8 * (tokens + _SPARE_TOKENS),
        "chunked_prefill_size": min(tokens + -tokens % 16, 512),
        "max_running_requests": 1,
        "attention_backend": "triton",  # which need not wait for a compiler of C++
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "log_level": "info",
    }
    if not gpu:
        return arguments | {"device": "cpu", "disable_overlap_schedule": True}
    eager = {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
    return arguments if graphs else arguments | eager


def _greedy(count: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}


class Sglang:
    name = SGLANG.package
    target = SGLANG

    def environment(self, *, gpu: bool) -> dict[str, str]:
        SGLANG.folder()
        return _EVERYWHERE | ({} if gpu else _ON_A_CPU)

    def probed_server(self, serving: Serving) -> list[str]:
        arguments = engine_arguments(serving.tokens, gpu=serving.gpu, graphs=serving.graphs) | {
            "model_path": serving.model,
            "tp_size": serving.ranks,
            "ep_size": serving.ranks if serving.splits_experts else 1,
            "enable_metrics": True,
            "skip_server_warmup": True,
            "sleep_on_idle": True,
            "disable_prefill_cuda_graph": True,
            "enforce_disable_flashinfer_allreduce_fusion": True,  # it hides a join in a norm
        }
        return ["dsv41_moe.adapter.sglang.rig", *as_flags(arguments), *serving.flags]

    def completion(self, prompt: list[int], count: int, salt: str) -> tuple[str, object]:
        body = {"input_ids": prompt, "sampling_params": _greedy(count)}
        return "/generate", body | {"extra_key": salt, "stream": True}

    def read_event(self, event: Any, tokens: int) -> tuple[int, str]:
        if "error" in event:
            return tokens, event["error"]["message"]
        about = event["meta_info"]
        return about["completion_tokens"], (about["finish_reason"] or {}).get("message", "")

    def peers(self, precision: Precision) -> dict[str, Peer]:
        return {"flashinfer": Peer("flashinfer_mxfp4", "flashinfer"), "marlin": Peer("marlin")}

    def model_runner(self) -> Callable[[Batching], WholeModel]:
        raise Refusal(
            "the engine is SGLang",
            "vLLM, to time a whole model",
            "pass --engine vllm, or leave the model out to time single layers",
        )

    def generate(self, model: Path, prompt: Sequence[int], count: int) -> Generation:
        from dsv41_moe.adapter.sglang.scheduler import ReportingEngine

        arguments = engine_arguments(len(prompt) + count, **where_it_runs())
        engine = ReportingEngine(model_path=str(model), **arguments)
        try:
            result = engine.generate(
                input_ids=list(prompt),
                sampling_params=_greedy(count),
                return_logprob=True,
                logprob_start_len=0,
            )
            scored = result["meta_info"]["input_token_logprobs"][1:]
            return Generation(result["output_ids"], [each[0] for each in scored], engine.reports())
        finally:
            engine.shutdown()

    def single_layers(self, max_tokens: int, rank: Rank) -> AbstractContextManager[object]:
        from dsv41_moe.adapter.sglang import standalone

        return standalone.rank(rank, max_tokens)

    def load_layer(
        self, shape: LayerShape, weights: Weights, settings: Settings | None, backend: str = "auto"
    ) -> LoadedLayer:
        from dsv41_moe.adapter.sglang import standalone

        return standalone.loaded_layer(shape, weights, settings, backend)
