"""The limits that SGLang takes on a Hopper GPU, for planning where it is not installed."""

from collections.abc import Iterable, Sequence

from dsv41_moe.adapter.planning import Decode, Limits
from dsv41_moe.adapter.planning.launch import Defaults, Format, Launch

_CHUNK = 8192
_MOST_REQUESTS = 4096
"""With no --max-running-requests, the cache's size decides, up to this."""
_PREFILL_STEPS = ((4, 33, 4), (48, 257, 16), (288, 513, 32), (576, 1025, 64), (1280, 4097, 256))


def limits_of(
    chunk: int,
    max_requests: int | None,
    widths: Iterable[int],
    decode_batches: Sequence[int],
    prefill_rows: Sequence[int],
) -> Limits:
    """The chunk bounds only prefill, and a decode batch can be larger."""
    requests, widths = max_requests or _MOST_REQUESTS, sorted(set(widths))
    batches = tuple(sorted({min(batch, requests) for batch in decode_batches}))
    largest = widths[-1] * max((max_requests or 0, *batches))
    if not batches:
        remedy = "turn decode graphs on"
    elif max_requests:
        remedy = f"pass --cuda-graph-max-bs-decode {max_requests}"
    else:
        remedy = "pass --max-running-requests and --cuda-graph-max-bs-decode, with one value"
    decodes = tuple(Decode(width, requests, batches) for width in widths)
    return Limits(max(chunk, largest, *prefill_rows), decodes, (), remedy, tuple(prefill_rows))


def _grid(top: int, *steps: tuple[int, int, int]) -> list[int]:
    return [size for step in steps for size in range(*step) if size <= top]


def _decode_batches(top: int, speculative: bool) -> list[int]:
    if speculative:
        steps = (1, 9, 1), (10, 33, 2), (40, 65, 4), (72, 257, 8), (272, top, 16)
    else:
        steps = (1, 3, 1), (4, 13, 4), (16, 257, 8), (272, 512, 16), (512, top, 32)
    return [*_grid(top, *steps), top]


def _limits(launch: Launch, kind: Format, draft: bool) -> Limits:
    chunk, width = launch.max_tokens or _CHUNK, launch.spec_tokens + 1
    usual = 256 if kind == "deepseek" else 48 if launch.spec_tokens else None
    top = launch.max_requests or (256 if launch.ranks < 4 else 512)
    batches = launch.graph_batches or _decode_batches(top, launch.spec_tokens > 0)
    no_prefill = draft or launch.graph_batches or kind == "deepseek"
    prefill = [] if no_prefill else _grid(chunk, *_PREFILL_STEPS, (4608, chunk + 1, 512))
    widths = (width - 1, width) if draft else (width,)
    return limits_of(chunk, launch.max_requests or usual, widths, batches, prefill)


# Its `mxfp4` method has no linear layers, and only gpt-oss does without them.
_FORMATS: tuple[Format, ...] = "deepseek", "gpt-oss", "store_dtype", "routed_experts_quant_method"
DEFAULTS = Defaults("SGLang", _FORMATS, False, _limits)
