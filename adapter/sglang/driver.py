"""SGLang behind the Engine protocol. It is imported late, once its environment is set."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dsv41_moe.adapter.engine import ON_A_CPU, Generation, LayerShape, LoadedLayer, Rank, Weights
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.adapter.sglang.target import SGLANG

_EVERYWHERE = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ON_A_CPU = ON_A_CPU | {
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_NCCL_SO_PATH": os.devnull,  # with no NCCL to load, ranks use Gloo
}
_SPARE_TOKENS = 64
"""SGLang keeps some of a context and of the cache for itself."""


def engine_arguments(tokens: int) -> dict[str, Any]:
    """Arguments that start a small model quickly, for one request of `tokens` tokens."""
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
    if os.environ.get("TRITON_INTERPRET") == "1":
        return arguments | {"device": "cpu", "disable_overlap_schedule": True}
    if os.environ.get(f"{SWITCH}_BACKEND") == "reference":
        return arguments | {"disable_cuda_graph": True}
    return arguments


class Sglang:
    name = SGLANG.package
    target = SGLANG

    def environment(self, *, gpu: bool) -> dict[str, str]:
        SGLANG.folder()
        return _EVERYWHERE | ({} if gpu else _ON_A_CPU)

    def generate(
        self, model: Path, prompt: Sequence[int], count: int, *, tensor_parallel: int = 1
    ) -> Generation:
        from dsv41_moe.adapter.sglang.scheduler import ReportingEngine

        arguments = engine_arguments(len(prompt) + count)
        engine = ReportingEngine(model_path=str(model), tp_size=tensor_parallel, **arguments)
        try:
            result = engine.generate(
                input_ids=list(prompt),
                sampling_params={"temperature": 0, "max_new_tokens": count, "ignore_eos": True},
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
        self, shape: LayerShape, weights: Weights, settings: Settings | None
    ) -> LoadedLayer:
        from dsv41_moe.adapter.sglang import standalone

        return standalone.loaded_layer(shape, weights, settings)
