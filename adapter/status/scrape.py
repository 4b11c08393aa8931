"""A running server's status, from its /metrics."""

import re
from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import urlopen

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from dsv41_moe.adapter.status import metrics
from dsv41_moe.kernels.refusal import Refusal

MAX_BYTES = 64 << 20
_TIMEOUT_SECONDS = 20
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


def run_status(url: str) -> StatusResult:
    """It is ok if a layer is ours, and none has met a fault."""
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            body = response.read(MAX_BYTES + 1)
        if len(body) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        ranks = parse_ranks(body.decode())
    except (OSError, HTTPException, ValueError, LookupError, OverflowError) as error:
        raise Refusal(
            f"{url} cannot be read: {error}",
            "a running server's metrics",
            "check the address, and start SGLang with --enable-metrics",
        ) from None
    if not ranks:
        raise Refusal(
            f"{url} has no series of ours, so no layer is known to run on our kernels",
            "a server with the plugin on, and a model with expert layers",
            "look for dsv41-moe in the server's log, and run `dsv41-moe check` in its image",
        )
    faults = any(layer.fault for rank in ranks for layer in rank.layers)
    return StatusResult(any(rank.layers_converted for rank in ranks) and not faults, ranks)
