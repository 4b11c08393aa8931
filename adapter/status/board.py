"""Every rank's ledger, as a process that sends or passes on tokens sees them."""

import asyncio
import time
import weakref
from collections.abc import AsyncIterator, Sequence
from logging import Logger
from typing import NamedTuple

from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.adapter.status.far import POLL_SECONDS, UNREADABLE, Far
from dsv41_moe.adapter.status.ledger import LINGER_SECONDS, Address, Ledger, counters_at
from dsv41_moe.adapter.status.report import RankReport
from dsv41_moe.kernels.faults import MEANINGS, tag_and_code
from dsv41_moe.kernels.refusal import Refusal

GRACE_SECONDS = 10.0
"""How long past the linger a front end waits for the engine to stop by itself."""


class Fault(NamedTuple):
    rank: int
    layer: str
    code: int

    def refusal(self) -> Refusal:
        if self.code == UNREADABLE:
            what = ": its host does not answer, so its fault word cannot be read"
        else:
            what = f" in layer {self.layer}: {MEANINGS.get(self.code, 'an unknown code')}"
        return Refusal(
            f"fault {self.code} on rank {self.rank}{what}",
            "a step that the kernels could compute, before any of its tokens are sent",
            "restart the server, which serves nothing more and is about to exit",
        )


class Board:
    """It is true if any rank has a layer of ours. Of another host's ledger it has a copy."""

    def __init__(self, reports: Sequence[RankReport] = ()) -> None:
        self._far = Far()
        self.reports = {report.rank: report for report in reports}
        self.ledgers = {
            rank: self._open(report, report.ledger)
            for rank, report in self.reports.items()
            if report.ledger
        }

    def __bool__(self) -> bool:
        return bool(self.ledgers)

    def _open(self, report: RankReport, address: Address) -> Ledger:
        try:
            return Ledger.open(address)
        except OSError as error:
            if report.relay:
                words = max(counters_at(layer.tag).stop for layer in report.converted())
                return self._far.copy(report.relay, address.name, words)
            raise Refusal(
                f"the fault word of rank {report.rank} is out of this process's reach: {error}",
                "the processes of one host under one user and in one PID namespace",
                f"start them in one container, or {WAY_BACK}",
            ) from None

    @property
    def spans_hosts(self) -> bool:
        return bool(self._far)

    def ask(self) -> None:
        """Wait for other hosts' fault words, as they are now."""
        self._far.ask()

    def follow(self) -> None:
        """For a process that must not wait: its copies then trail their ledgers by a moment."""
        if self._far:
            self._far.follow()
            weakref.finalize(self, self._far.stop)

    def fault(self) -> Fault | None:
        """It covers each step whose tokens have reached the host: those waited for every rank.

        Of other hosts' ranks, it covers those whose tokens were here before the last `ask`.
        """
        for rank, ledger in self.ledgers.items():
            if word := ledger.fault():
                tag, code = tag_and_code(word)
                names = {layer.tag: layer.name for layer in self.reports[rank].converted()}
                return Fault(rank, names.get(tag, f"number {tag}"), code)
        return None

    def check(self) -> None:
        if fault := self.fault():
            raise fault.refusal()

    def _lingered(self, fault: Fault, since: float) -> bool:
        return time.monotonic() - since >= self.ledgers[fault.rank].words[LINGER_SECONDS]

    def hold(self, logger: Logger) -> None:
        """After a fault, stand still while the front end fails the requests, and then raise."""
        if not (fault := self.fault()):
            return
        logger.error("%s", fault.refusal())
        began = time.monotonic()
        while self.fault() and not self._lingered(fault, began):
            time.sleep(POLL_SECONDS)
        self.check()

    async def watch(self) -> AsyncIterator[Fault | None]:
        """It raises once the engine should have stopped, which may be waiting in a collective."""
        sound = time.monotonic()
        while True:
            yield (fault := self.fault())
            if not fault:
                sound = time.monotonic()
            elif self._lingered(fault, sound + GRACE_SECONDS):
                raise fault.refusal()
            await asyncio.sleep(POLL_SECONDS)
