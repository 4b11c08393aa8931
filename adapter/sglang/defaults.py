"""The limits that SGLang takes on a Hopper GPU, for planning where it is not installed."""

from collections.abc import Iterable, Sequence

from dsv41_moe.adapter.planning import Decode, Gather, Limits
from dsv41_moe.adapter.planning.launch import Defaults, Format, Launch, Reason

_CHUNK = 8192
_MOST_REQUESTS = 4096
"""With no --max-running-requests, the cache's size decides, up to this."""
_PREFILL_STEPS = ((4, 33, 4), (48, 257, 16), (288, 513, 32), (576, 1025, 64), (1280, 4097, 256))


def group_requests(requests: int | None, groups: int, multiple: int) -> int | None:
    """The most in one group of data-parallel attention, padded as its largest graph is."""
    if not requests or groups == 1:
        return requests
    share = max(1, requests // groups)
    return share + -share % multiple


def limits_of(
    chunk: int,
    max_requests: int | None,
    widths: Iterable[int],
    decode_batches: Sequence[int],
    prefill_rows: Sequence[int],
    groups: int = 1,
) -> Limits:
    """The chunk bounds only prefill, and a decode batch can be larger.

    Sizes are those of one group of data-parallel attention. The experts get the rows of all
    `groups`, and a graph pads each group's to the same count.
    """
    requests, widths = max_requests or _MOST_REQUESTS, sorted(set(widths))
    batches = tuple(sorted({min(batch, requests) for batch in decode_batches}))
    largest = widths[-1] * max((max_requests or 0, *batches))
    if not batches:
        remedy = "drop --disable-decode-cuda-graph and any --cuda-graph-backend-decode disabled"
    elif max_requests:
        remedy = f"pass --cuda-graph-max-bs-decode {max_requests}"
    else:
        remedy = "pass --max-running-requests and --cuda-graph-max-bs-decode, with one value"
    decodes = tuple(Decode(width, requests, batches) for width in widths)
    most = max(chunk, largest, *prefill_rows)
    return Limits(most, decodes, (), remedy, tuple(prefill_rows), Gather(groups))


def _grid(top: int, *steps: tuple[int, int, int]) -> list[int]:
    return [size for step in steps for size in range(*step) if size <= top]


def _decode_batches(top: int, speculative: bool) -> list[int]:
    if speculative:
        steps = (1, 9, 1), (10, 33, 2), (40, 65, 4), (72, 257, 8), (272, top, 16)
    else:
        steps = (1, 3, 1), (4, 13, 4), (16, 257, 8), (272, 512, 16), (512, top, 32)
    return [*_grid(top, *steps), top]


def _limits(launch: Launch, kind: Format, draft: bool) -> Limits:
    groups, width = launch.data_parallel, launch.spec_tokens + 1
    chunk = max(1, (launch.max_tokens or _CHUNK) // groups)
    usual = 256 if kind == "deepseek" else 48 if launch.spec_tokens else None
    top = group_requests(launch.max_requests, groups, 1) or (256 if launch.ranks < 4 else 512)
    batches = launch.graph_batches or _decode_batches(top, launch.spec_tokens > 0)
    no_prefill = draft or launch.graph_batches or kind == "deepseek"
    prefill = [] if no_prefill else _grid(chunk, *_PREFILL_STEPS, (4608, chunk + 1, 512))
    widths = (width - 1, width) if draft else (width,)
    requests = group_requests(launch.max_requests or usual, groups, launch.ranks // groups)
    return limits_of(chunk, requests, widths, batches, prefill, groups)


def _unserved(model_type: str, kind: Format, _: bool) -> Reason | None:
    if model_type.startswith(("minimax_m3", "step3p5", "step5")):
        return "its model has a SwiGLU of its own", "SwiGLU with a limit at most, or SiTU", ""
    if model_type.startswith("llama4"):
        return "its model applies routing weights to the input", "a weighted sum", ""
    if model_type.startswith("ergo"):
        return "its model loads experts only for SGLang's own methods", "the usual loader", ""
    if model_type == "gpt_oss" and kind != "gpt-oss":
        return (
            f"it is gpt-oss, in the format {kind}",
            "the format that SGLang's loader for gpt-oss reads",
            "serve OpenAI's MXFP4 checkpoint",
        )
    return None


# Its `mxfp4` method, online or not, has no linear layers, and only gpt-oss does without them.
# It reads the MXFP4 of Quark only on AMD's GPUs, and that of AutoRound only on Intel's.
_FORMATS: tuple[Format, ...] = (
    "deepseek",
    "gpt-oss",
    "compressed-tensors",
    "store_dtype",
    "routed_experts_quant_method",
)
DEFAULTS = Defaults("SGLang", _FORMATS, False, _limits, _unserved, groups_share_ranks=True)
