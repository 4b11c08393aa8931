"""What a step pays for other hosts' fault words: `python -m tests.benchmarks.hosts`.

Relays and the store are real, and all on this machine's loopback interface.
"""

import statistics
import time

from torch import distributed

from dsv41_moe.adapter.status import Board, relay
from dsv41_moe.adapter.status.ledger import Ledger
from dsv41_moe.adapter.status.report import Relay
from tests.adapter.status.reports import out_of_reach, report

RANKS_PER_HOST = 8
ROUNDS = 2000


def microseconds(step):
    """The median and the 99th percentile."""
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        step()
        times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times), statistics.quantiles(times, n=100)[-1]


def main():
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
    reports = []
    for host in range(4):
        ranks = range(host * RANKS_PER_HOST, (host + 1) * RANKS_PER_HOST)
        own = [report(rank, Ledger.create()) for rank in ranks]
        if host:
            its_relay = Relay("127.0.0.1", store.port, f"host {host}")
            relay.start(its_relay, tuple(each.ledger for each in own))
            own = [out_of_reach(each, its_relay) for each in own]
        reports += own
        board = Board(reports)

        def step(board=board):
            if board.spans_hosts:
                board.ask()
            board.check()

        print("{} hosts: median {:.1f} us, p99 {:.1f} us".format(host + 1, *microseconds(step)))


if __name__ == "__main__":
    main()
