"""Ledgers as another process sees them, and ranks that differ."""

import logging
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from unittest import mock

import msgspec
import pytest
from torch import distributed

from dsv41_moe.adapter.status import Board, Fault, RankReport, ranks
from dsv41_moe.adapter.status import ledger as ledger_module
from dsv41_moe.adapter.status.ledger import FAULT, LATCH, LINGER_SECONDS, Ledger, counters_at
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter.status.reports import IDENTITY, out_of_reach, report

logger = logging.getLogger(__name__)


@pytest.fixture
def ledgers():
    return [Ledger.create(), Ledger.create()]


@pytest.fixture
def reports(ledgers):
    return [report(rank, ledger) for rank, ledger in enumerate(ledgers)]


def test_a_fault_has_its_rank_and_layer_and_outlasts_its_word_on_every_board(ledgers, reports):
    board = Board(reports)
    assert board.fault() is None
    ledgers[1].words[FAULT] = 2 * 256 + 1
    assert board.fault() == Fault(1, "draft:layers.2", 1)
    ledgers[1].words[FAULT] = 0
    with pytest.raises(
        Refusal, match=r"fault 1 on rank 1 in layer draft:layers\.2: an id names no"
    ):
        Board(reports).check()


def test_a_step_is_held_for_the_linger_and_then_raises_unless_a_gate_revives_it(ledgers, reports):
    words = ledgers[0].words
    words[LATCH], words[LINGER_SECONDS] = 1, 600
    step = threading.Thread(target=Board(reports).hold, args=(logger,))
    step.start()
    step.join(0.2)
    assert step.is_alive()
    words[LATCH] = 0
    step.join()
    words[FAULT], words[LINGER_SECONDS] = 1, 0
    with pytest.raises(Refusal, match="fault 1 on rank 0"):
        Board(reports).hold(logger)


@pytest.mark.parametrize("opened_again", [False, True])
def test_a_call_is_a_fault_only_while_its_layer_is_closed(opened_again):
    ledger = Ledger.create()
    reader = Ledger.open(ledger.address)
    ledger.words[counters_at(1).start] = 5
    for tag in (1, 2):
        ledger.close(tag, 256 * tag + 2)
    ledger.open_again(2)
    for tag in (0, 2):
        ledger.words[counters_at(tag).start] += 1
    assert reader.fault() == 0
    ledger.words[counters_at(1).start] += 1
    if opened_again:
        ledger.open_again(1)
    assert reader.fault() == 256 + 2


def test_a_ledger_needs_no_memfd_in_os_and_passes_to_no_other_program(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    ledger = Ledger.create()
    ledger.words[FAULT] = 7
    assert Ledger.open(ledger.address).fault() == 7
    assert not os.get_inheritable(ledger.address.descriptor)


@pytest.mark.parametrize("change", [{"process": 2**30}, {"name": "dsv41-moe-of-another-host"}])
def test_a_ledger_out_of_reach_with_no_relay_is_refused(reports, change):
    far = msgspec.structs.replace(reports[1].ledger, **change)
    with pytest.raises(Refusal, match="the fault word of rank 1 is out of this process's reach"):
        Board([reports[0], msgspec.structs.replace(reports[1], ledger=far)])


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (
            {"identity": {"DSV41_MOE_TUNE": "True"}},
            "DSV41_MOE_TUNE is True on rank 1, and False on",
        ),
        ({"numeric_class": "bf16"}, "class of .*layers.2 is bf16 on rank 1, and fp8 on rank 0"),
    ],
)
def test_a_rank_that_differs_is_named_with_what_differs(ledgers, reports, change, found):
    ranks.require_one_server(reports, "the driver", IDENTITY)
    with pytest.raises(Refusal, match=found):
        ranks.require_one_server([reports[0], report(1, ledgers[1], **change)], "it", IDENTITY)


def _attempt(function, *args):
    try:
        return function(*args)
    except Refusal as refusal:
        return refusal.found


def _as_rank(port, rank):
    """Two meetings, rank 1's silence, and then its late report as the only stage with experts."""
    ledger_module.this_host = lambda: f"host {rank}"
    store = distributed.TCPStore("127.0.0.1", port)
    distributed.init_process_group(
        "gloo", timeout=timedelta(minutes=1), store=store, rank=rank, world_size=2
    )
    found = [_attempt(ranks.meet, [0, 1], {"X": value}) for value in ("same", f"pin {rank}")]
    own = Ledger.create()
    if rank == 0:
        with mock.patch.object(ranks, "PATIENCE", timedelta(seconds=0.1)):
            ranks.publish(report(0, own))
            found += [_attempt(ranks.meet, [0, 1], {}), _attempt(ranks.gather)]
            found.append(_attempt(partial(ranks.gather, wait=True)))
    distributed.barrier()
    if rank == 1:
        time.sleep(0.3)
        own.words[FAULT] = 1 * 256 + 1
        ranks.publish(report(1, own))
    reports = ranks.gather(wait=True)
    reports[0] = RankReport(0, IDENTITY, [], None, "host 0")
    reports = ranks.with_relays(reports)
    ranks.require_one_server(reports, "it", IDENTITY)
    board = Board([reports[0], out_of_reach(reports[1])])
    board.ask()
    distributed.barrier()
    return found, board.fault()


def test_real_ranks_refuse_one_that_differs_or_lacks_the_plugin_and_hear_another_host(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        (first, heard), (second, _) = processes.map(_as_rank, [store.port] * 2, range(2))
    assert first[:2] == second == [None, "X is pin 1 on rank 1, and pin 0 on rank 0"]
    assert [found[:30] for found in first[2:]] == ["rank 1 runs without the plugin"] * 3
    assert heard == Fault(1, "layers.10", 1)
