"""A running server's status, from its /metrics."""

import re
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import msgspec
from _dsv41_moe_boot import unquoted
from prometheus_client.parser import text_string_to_metric_families

from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.status import metrics
from dsv41_moe.kernels.refusal import Refusal

MAX_BYTES = 64 << 20
_TIMEOUT_SECONDS = 20
_ENGINE_SERIES = re.compile(r"\b(vllm|sglang)[:_]")
_FIELDS = {metrics.CALLS: "calls", metrics.ROWS: "rows", metrics.FAULT: "fault"}


class LayerStatus(msgspec.Struct):
    name: str
    precision: str | None = None
    backend: str | None = None
    calls: int = 0
    rows: int = 0
    fault: int = 0
    reason: str | None = None
    """Why it is on the engine's kernels, if it is."""


class RankStatus(msgspec.Struct, frozen=True):
    rank: int
    layers_converted: int
    layers_declined: int
    layers: list[LayerStatus]


class StatusResult(msgspec.Struct, frozen=True):
    ok: bool
    ranks: list[RankStatus]


def metrics_url(typed: str) -> str:
    """From a server's address, with or without its scheme, /v1 or /metrics."""
    typed = unquoted(typed)
    parts = urlsplit(typed if "://" in typed else f"http://{typed}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    path = parts.path.rstrip("/").removesuffix("/metrics").removesuffix("/v1")
    return parts._replace(path=f"{path}/metrics").geturl()


def _natural(layer: LayerStatus) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), layer.name)


def parse_ranks(text: str) -> list[RankStatus]:
    ours = "\n".join(line for line in text.split("\n") if line.startswith("dsv41_moe_"))
    known = {series.name: series for series in metrics.SERIES}
    ranks: dict[int, dict[str, LayerStatus]] = {}
    for family in text_string_to_metric_families(ours):
        for sample in (each for each in family.samples if each.name in known):
            series, labels = known[sample.name], sample.labels
            layers = ranks.setdefault(int(labels["rank"]), {})
            layer = layers.setdefault(labels["layer"], LayerStatus(labels["layer"]))
            for label in series.labels[2:]:
                setattr(layer, label, labels[label])
            if series in _FIELDS:
                setattr(layer, _FIELDS[series], int(sample.value))
    return [
        RankStatus(
            rank,
            sum(layer.backend is not None for layer in layers.values()),
            sum(layer.reason is not None for layer in layers.values()),
            sorted(layers.values(), key=_natural),
        )
        for rank, layers in sorted(ranks.items())
    ]


def _remedy(error: Exception) -> str:
    if isinstance(error, HTTPError) and error.code == HTTPStatus.NOT_FOUND:
        return "check the address, and start SGLang with --enable-metrics"
    if isinstance(getattr(error, "reason", error), ConnectionError | TimeoutError):
        return "wait if the server is still loading, or give its address, as `status HOST:PORT`"
    return "give the address of the engine itself, and not that of a proxy or another service"


def _fetch(url: str) -> str:
    local = urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
    opener = build_opener(ProxyHandler({} if local else None))  # a proxy has its own localhost
    with opener.open(url, timeout=_TIMEOUT_SECONDS) as response:
        body: bytes = response.read(MAX_BYTES + 1)
    if len(body) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return body.decode()


def run_status(url: str) -> StatusResult:
    """It is ok if a layer is ours, and none has met a fault."""
    try:
        ranks = parse_ranks(text := _fetch(url))
    except (OSError, HTTPException, ValueError, LookupError, OverflowError) as error:
        cause = error.reason if type(error) is URLError else error
        found = f"{url} cannot be read: {str(cause)!r:.200}"
        raise Refusal(found, "a running server's metrics", _remedy(error)) from None
    if not ranks and not _ENGINE_SERIES.search(text):
        raise Refusal(
            f"{url} has no series of ours, nor any of vLLM's or SGLang's",
            "a running server's metrics",
            "check the address, and if it is right, send a request and try again",
        )
    if not ranks:
        raise Refusal(
            f"{url} has no series of ours, so the server runs on the engine's own kernels",
            "a server with the plugin on, and a model with expert layers",
            f"unless you turned it off with {SWITCH}=0, run `dsv41-moe check MODEL` in the "
            "server's environment",
        )
    faults = any(layer.fault for rank in ranks for layer in rank.layers)
    return StatusResult(any(rank.layers_converted for rank in ranks) and not faults, ranks)
