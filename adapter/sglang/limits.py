"""The batches that SGLang can form and the graphs that it captures, from its own settings."""

from sglang.srt import runtime_context as context
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from dsv41_moe.adapter.planning import Limits
from dsv41_moe.adapter.sglang.defaults import group_requests, limits_of


def _captured(phase: str) -> list[int]:
    """Requests for decode, and tokens for prefill."""
    graphs = context.get_exec().graph.cuda_graph_config
    if (
        graphs is None
        or graphs[phase].backend == "disabled"
        or context.get_device().device == "cpu"
    ):
        return []
    return list(graphs[phase].bs or ())


def captures_graphs() -> bool:
    return bool(_captured("decode") or _captured("prefill"))


def current_limits(is_draft: bool) -> Limits:
    schedule, speculation = context.get_schedule(), context.get_spec()
    algorithm = SpeculativeAlgorithm.from_string(speculation.speculative_algorithm)
    widths, prefill = [1], _captured("prefill")
    if algorithm.is_speculative():
        # DSpark's draft has a row fewer than its target, unless its checkpoint says otherwise.
        tokens = speculation.speculative_num_draft_tokens
        widths = [tokens, algorithm.get_num_tokens_per_req_for_target_verify(tokens, is_draft)]
    if is_draft and (algorithm.is_eagle() or algorithm.is_standalone()):
        widths.append(speculation.speculative_eagle_topk)
    elif is_draft:
        prefill = []
    chunk = context.max_prefill_buffer_tokens() or schedule.max_prefill_tokens
    parallel, overlap = context.get_parallel(), context.get_exec().overlap
    groups, halves = parallel.attn_dp_size, 2 if overlap.enable_two_batch_overlap else 1
    requests = group_requests(schedule.max_running_requests, groups, halves * parallel.attn_tp_size)
    return limits_of(chunk, requests, widths, _captured("decode"), prefill, groups)
