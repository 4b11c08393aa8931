"""What `vllm serve` takes on a Hopper GPU, for planning where vLLM is not installed."""

from typing import get_args

from dsv41_moe.adapter.planning import Decode, Gather, Limits
from dsv41_moe.adapter.planning.launch import Defaults, Format, Launch, Reason

_MAX_TOKENS, _MAX_REQUESTS, _GRAPH_ROWS = 8192, 1024, 512


def graph_remedy(max_requests: int, shared_width: int | None = None) -> str:
    """A `shared_width` is the rows of a request where decode has no graphs of its own."""
    if shared_width:
        return f"pass -cc.max_prefill_cudagraph_capture_tokens={max_requests * shared_width}"
    return f"pass -cc.max_decode_cudagraph_capture_requests={max_requests}"


def _grid(top: int) -> set[int]:
    return {size for size in (1, 2, 4, *range(8, 256, 8), *range(256, top + 1, 16)) if size <= top}


def _gather(launch: Launch) -> Gather:
    """With whole experts over several engines, each engine's ranks split its rows."""
    shares = launch.ranks if launch.expert_parallel and launch.data_parallel > 1 else 1
    return Gather(launch.data_parallel * shares, shares)


def _limits(launch: Launch, _: Format, draft: bool) -> Limits:
    """The target verifies `width` rows for a request, and its draft proposes a `block`."""
    width, block = launch.spec_tokens + 1, launch.spec_tokens if draft else 0
    max_tokens = launch.max_tokens or _MAX_TOKENS
    max_requests = min(launch.max_requests or _MAX_REQUESTS, max_tokens)
    top = min(2 * max_requests * width, _GRAPH_ROWS, max_tokens)
    most = min(max_requests, _GRAPH_ROWS) if width > 1 else max_requests
    uniform = {width * batch for batch in (*(_grid(most) if width > 1 else ()), most)}
    rows = _grid(top) | {size for size in (*uniform, max_tokens) if size <= top}
    top = max(rows)
    batches = {min(-(-size // width), max_requests) for size in rows if size + -size % width <= top}
    if launch.graph_batches:
        rows, batches, top = set(), set(launch.graph_batches), max_tokens
    # A batch size past what the graphs can hold is captured at the most that they can.
    reach = min(max_requests, max_tokens // width)
    ceiling = min(reach, top // (block or width))
    captured = tuple(sorted({min(batch, ceiling) for batch in batches} - {0}))
    decode = Decode(block or width, reach if block else max_requests, captured)
    graph_rows, remedy = () if block else tuple(sorted(rows)), graph_remedy(max_requests)
    return Limits(max_tokens, (decode,), graph_rows, remedy, gather=_gather(launch))


def _unserved(model_type: str, kind: Format, expert_parallel: bool) -> Reason | None:
    if model_type.startswith(("ergo", "muse_spark")):
        return "its model sums the experts in a way of its own", "a weighted sum", ""
    if model_type.startswith("llama4"):
        return "its model applies routing weights to the input", "a weighted sum", ""
    if kind == "routed_experts_quant_method" and not model_type.startswith("bailing"):
        return f"vLLM reads {kind} only for Ling", "store_dtype, in any other model", ""
    if model_type != "gpt_oss":
        return None
    if kind in ("compressed-tensors", "inc", "online"):
        return (
            f"it is gpt-oss, in the format {kind}",
            "a format that vLLM's loader for gpt-oss reads whole",
            "serve OpenAI's MXFP4 checkpoint, or a Quark one",
        )
    if kind == "quark" and expert_parallel:
        return (
            "it is gpt-oss from Quark, whose loader in vLLM cannot deal out whole experts",
            "tensor parallelism",
            "drop --enable-expert-parallel",
        )
    return None


_FP8: tuple[Format, ...] = "deepseek", "compressed-tensors", "quark"
DEFAULTS = Defaults("vLLM", get_args(Format), True, _limits, _unserved, _FP8)
