"""The ledgers as Prometheus series. Reading them asks nothing of a device or of an engine."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from dsv41_moe.adapter.status.board import Board
from dsv41_moe.adapter.status.far import UNREADABLE
from dsv41_moe.adapter.status.report import RankReport
from dsv41_moe.kernels.faults import tag_and_code

MIRROR_SECONDS = 0.5
FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class Series(NamedTuple):
    name: str
    meaning: str
    labels: tuple[str, ...] = ("rank", "layer")

    @property
    def counts(self) -> bool:
        return self.name.endswith("_total")


CONVERTED = Series(
    "dsv41_moe_layer_converted",
    "1 for an expert layer that runs on dsv41-moe.",
    ("rank", "layer", "precision", "backend"),
)
DECLINED = Series(
    "dsv41_moe_layer_declined",
    "1 for an expert layer that was left on the engine's kernels.",
    ("rank", "layer", "reason"),
)
CALLS = Series("dsv41_moe_calls_total", "Calls of a layer, counted by the device.")
ROWS = Series("dsv41_moe_rows_total", "Rows in those calls, with the engine's padding.")
FAULT = Series("dsv41_moe_fault", "The code of the fault that a layer met, or 0.")
SERIES = (CONVERTED, DECLINED, CALLS, ROWS, FAULT)


def _samples(board: Board, ranks: Iterable[int]) -> Iterator[tuple[Series, tuple[str, ...], int]]:
    for rank in ranks:
        report = board.reports[rank]
        for name, reason in report.declined():
            yield DECLINED, (str(rank), name, reason), 1
        for layer in report.converted():
            ledger, labels = board.ledgers[rank], (str(rank), layer.name)
            calls, rows = ledger.counts(layer.tag)
            tag, code = tag_and_code(ledger.fault())
            yield CONVERTED, (*labels, layer.precision, layer.backend), 1
            yield CALLS, labels, calls
            yield ROWS, labels, rows
            yield FAULT, labels, code if tag == layer.tag or code == UNREADABLE else 0


class Collector:
    """For a registry in the process that answers scrapes."""

    def __init__(self) -> None:
        self.board = Board()

    def collect(self) -> Iterable[Metric]:
        families = {
            each: (CounterMetricFamily if each.counts else GaugeMetricFamily)(
                each.name, each.meaning, labels=each.labels
            )
            for each in SERIES
        }
        for series, labels, value in _samples(self.board, self.board.reports):
            families[series].add_metric(labels, value)
        return [family for family in families.values() if family.samples]


def _claim(folder: str, report: RankReport) -> bool:
    """Prometheus would add up the counters of two processes. With no ledger, a rank has none."""
    try:
        if report.ledger:
            Path(folder, report.ledger.name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def mirror(board: Board) -> None:
    """Keep ordinary metrics up with a board: Prometheus's multiprocess mode shows no others.

    It leaves out the ranks that another process already mirrors into the same folder.
    """
    folder = os.environ.get(FOLDER_VARIABLE)
    ranks = [rank for rank, report in board.reports.items() if folder and _claim(folder, report)]
    if not ranks:
        return
    counters = {each: Counter(*each, registry=None) for each in SERIES if each.counts}
    gauges = {
        each: Gauge(*each, registry=None, multiprocess_mode="max")
        for each in SERIES
        if not each.counts
    }
    shown: dict[tuple[Series, tuple[str, ...]], int] = {}

    def follow() -> None:
        while True:
            for series, labels, value in _samples(board, ranks):
                if value == (before := shown.get((series, labels))):
                    continue
                if series.counts:
                    counters[series].labels(*labels).inc(value - (before or 0))
                else:
                    gauges[series].labels(*labels).set(value)
                shown[series, labels] = value
            time.sleep(MIRROR_SECONDS)

    threading.Thread(target=follow, name="dsv41-moe metrics", daemon=True).start()
