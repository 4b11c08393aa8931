"""The batches that vLLM can form and the graphs that it captures, from its own configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm.compilation import backends
from vllm.config import CUDAGraphMode
from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)

from dsv41_moe.adapter.planning import Decode, Limits
from dsv41_moe.adapter.vllm.defaults import graph_remedy


def _decodes(config: Any, widths: Mapping[int, int], batches: Sequence[int]) -> tuple[Decode, ...]:
    most = decode_cudagraph_capture_max_tokens(config.compilation_config)
    shapes = decode_cudagraph_capture_shapes(batches, widths, most)
    return tuple(
        Decode(width, max_batch, tuple(batch for batch, rows in shapes if rows == width))
        for width, max_batch in widths.items()
    )


def current_limits(config: Any) -> Limits:
    """For the model that is being built, which vLLM tags if it is a draft."""
    return replace(_batches(config), lanes=max(config.parallel_config.num_ubatches, 1))


def _batches(config: Any) -> Limits:
    compilation, scheduler = config.compilation_config, config.scheduler_config
    mode, speculation = compilation.cudagraph_mode, config.speculative_config
    max_tokens, max_batch = scheduler.max_num_batched_tokens, scheduler.max_num_seqs
    width = config.uniform_decode_query_len
    widths = config.get_decode_cudagraph_query_lens(width)
    is_draft = speculation is not None and backends.model_tag != "backbone"
    # DSpark and DFlash draft a whole block for each request, in decode graphs alone.
    block = is_draft and getattr(speculation.speculator_config, "num_query_tokens", 0)
    if block:
        widths = {block: min(max_batch, max_tokens // width)}
    if mode == CUDAGraphMode.NONE:
        remedy = "drop --enforce-eager and any -cc.cudagraph_mode=NONE"
        return Limits(max_tokens, _decodes(config, widths, ()), (), remedy)

    batches = compilation.decode_cudagraph_capture_request_sizes or ()
    if block:
        return Limits(max_tokens, _decodes(config, widths, batches), (), graph_remedy(max_batch))
    decodes = _decodes(config, widths, batches if mode.separate_routine() else ())
    rows: list[int] = []
    if mode.mixed_mode() != CUDAGraphMode.NONE:
        rows += compilation.prefill_cudagraph_capture_token_sizes or ()
    if speculation is not None and speculation.enable_adaptive_verification:
        rows += config.get_varlen_decode_cudagraph_token_sizes(width)
    if is_draft and (single := config.get_draft_decode_cudagraph_request_sizes()):
        decodes += _decodes(config, {1: max_batch}, single)  # it goes on a token at a time
    remedy = graph_remedy(max_batch, None if mode.separate_routine() else width)
    return Limits(max_tokens, decodes, tuple(rows), remedy)
