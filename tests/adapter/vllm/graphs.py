"""Our view of vLLM's limits, beside the graphs that its own manager would capture."""

import json
from unittest import mock

import torch
from vllm.compilation.backends import set_model_tag
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils

from dsv41_moe.adapter.vllm.limits import current_limits
from tests.adapter import configs


def _config(folder, max_tokens, max_requests, spec_tokens, compilation):
    """As on a GPU: for a CPU vLLM turns graphs off and moves the token limit, which is undone."""
    speculation = {"method": "dspark", "num_speculative_tokens": spec_tokens}
    config = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_batched_tokens=max_tokens,
        max_num_seqs=max_requests,
        speculative_config=speculation if spec_tokens else None,
    ).create_engine_config()
    config.scheduler_config.max_num_batched_tokens = max_tokens
    config.model_config.enforce_eager = False
    compilation = {"cudagraph_mode": "FULL_AND_PIECEWISE"} | compilation
    config.compilation_config = CompilationConfig(**compilation)
    config._set_cudagraph_sizes()
    return config


def _captured_rows(config, mode, widths):
    with (
        mock.patch.object(cudagraph_utils, "get_pp_group"),
        mock.patch.object(type(current_platform), "get_global_graph_pool"),
    ):
        manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, widths)
    return {graph.num_tokens for graphs in manager._capture_descs.values() for graph in graphs}


def limits_and_graphs(folder, cases):
    """For each case and model, our limits and the row counts of vLLM's graphs."""
    (folder / "config.json").write_text(json.dumps(configs.DEEPSEEK_V41))
    results = {}
    for name, (max_tokens, max_requests, spec_tokens, compilation) in cases.items():
        config = _config(folder, max_tokens, max_requests, spec_tokens, compilation)
        mode = config.compilation_config.cudagraph_mode
        rows = _captured_rows(config, mode, {spec_tokens + 1: max_requests})
        results[name] = {"target": (current_limits(config), rows)}
        if spec_tokens:
            mode = CUDAGraphMode.FULL_DECODE_ONLY
            rows = _captured_rows(config, mode, {spec_tokens: max_requests})
            with set_model_tag("dspark_head"):
                results[name]["draft"] = current_limits(config), rows
    return results
