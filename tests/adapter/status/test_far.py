"""Ledgers that only a real relay can map, asked for through a real store."""

import asyncio
import os
import signal
import threading
import time
from functools import partial

import msgspec
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from torch import distributed

from dsv41_moe.adapter.gates.drill import comes_true
from dsv41_moe.adapter.status import Board, Fault, far, metrics, relay, scrape
from dsv41_moe.adapter.status import board as boards
from dsv41_moe.adapter.status.ledger import FAULT, LATCH, LINGER_SECONDS, Ledger, counters_at
from dsv41_moe.adapter.status.report import Relay
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter.status.reports import out_of_reach, report


class Hosts:
    """Rank 0 is the reader's neighbour, and ranks 1 and 2 have a host each."""

    def __init__(self):
        self.store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
        self.ledgers = [Ledger.create() for _ in range(3)]
        self.relays = {rank: Relay("127.0.0.1", self.store.port, f"of {rank}") for rank in (1, 2)}
        self.processes = {
            rank: relay.start(each, (self.ledgers[rank].address,))
            for rank, each in self.relays.items()
        }

    def board(self):
        near, *others = (report(rank, each) for rank, each in enumerate(self.ledgers))
        return Board([near, *(out_of_reach(each, self.relays[each.rank]) for each in others)])


@pytest.fixture(scope="module")
def started():
    host = Hosts()
    yield host
    for process in host.processes.values():
        process.stdin.close()  # as the end of its rank would
        assert process.wait(10) == 0


@pytest.fixture
def host(started):
    for ledger in started.ledgers:
        ledger.words[FAULT] = ledger.words[LATCH] = 0
    return started


def shown(board):
    collector, registry = metrics.Collector(), CollectorRegistry()
    collector.board = board
    registry.register(collector)
    return scrape.parse_ranks(generate_latest(registry).decode())


def test_each_question_sees_the_word_that_was_set_just_before_it(host):
    first, second = host.board(), host.board()
    for turn in range(100):
        host.ledgers[2].words[FAULT], host.ledgers[2].words[LATCH] = turn % 2 * (256 + 1), 0
        for board in (first, second):
            board.ask()
            assert board.fault() == (Fault(2, "layers.10", 1) if turn % 2 else None)
    host.ledgers[2].words[FAULT] = 0
    first.ask()
    assert first.fault() == Fault(2, "layers.10", 1)
    assert host.store.num_keys() < 30


def test_a_front_end_gets_counts_and_faults_without_asking(host):
    board = host.board()
    board.follow()
    host.ledgers[1].words[counters_at(2).start + 1] = 2**40
    assert comes_true(lambda: shown(board)[1].layers[0].rows == 2**40)
    host.ledgers[1].words[FAULT] = 1
    assert comes_true(lambda: board.fault() == Fault(1, "layers.2", 1))


def test_a_host_that_stops_answering_is_a_fault_for_good(host, monkeypatch):
    monkeypatch.setattr(far, "ANSWER_SECONDS", 1)
    core, front = host.board(), host.board()
    core.ask()
    front.follow()
    host.processes[2].send_signal(signal.SIGSTOP)
    try:
        os.waitpid(host.processes[2].pid, os.WUNTRACED)
        core.ask()
        assert comes_true(front.fault)
    finally:
        host.processes[2].send_signal(signal.SIGCONT)
    core.ask()
    for board in (core, front):
        with pytest.raises(Refusal, match="fault 255 on rank 2: its host does not answer"):
            board.check()
    faults = [{layer.fault for layer in rank.layers if layer.backend} for rank in shown(front)]
    assert faults == [{0}, {0}, {255}]


def test_a_store_that_ends_fails_a_step_at_once_but_not_a_front_end_that_is_ending_too(host):
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
    ending = Relay("127.0.0.1", store.port, "far")
    far.connect(ending.host, ending.port, store.timeout).set("far/ready", b"")
    reports = [out_of_reach(report(0, host.ledgers[0]), ending)]
    core, front = Board(reports), Board(reports)
    front.follow()
    asking = threading.Thread(target=core.ask)
    asking.start()
    assert comes_true(partial(store.check, ["dsv41_moe/relays/far/2/question/0"]))
    del store
    asking.join(10)
    time.sleep(0.2)
    assert (core.fault().code, front.fault()) == (far.UNREADABLE, None)


def test_a_relay_that_cannot_map_its_ledgers_is_refused(host):
    absent = msgspec.structs.replace(host.ledgers[0].address, process=2**30)
    with pytest.raises(Refusal, match="the relay of this host's fault words ended with status 1"):
        relay.start(host.relays[1], (absent,))


def test_a_front_end_gives_up_on_an_engine_that_outlasts_its_linger(monkeypatch):
    monkeypatch.setattr(boards, "GRACE_SECONDS", 0.3)
    ledger, seen = Ledger.create(), []
    ledger.words[FAULT], ledger.words[LINGER_SECONDS] = 1, 600

    async def watch():
        async for fault in Board([report(0, ledger)]).watch():
            seen.append(fault)
            assert len(seen) < 12
            if len(seen) == 10:
                ledger.words[LINGER_SECONDS] = 0

    with pytest.raises(Refusal, match="fault 1 on rank 0"):
        asyncio.run(watch())
    assert len(seen) == 10
