"""Every rank's ledger, as a process that sends or passes on tokens sees them."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from logging import Logger
from typing import NamedTuple

from dsv41_moe.adapter.settings import WAY_BACK
from dsv41_moe.adapter.status.ledger import LINGER_SECONDS, Ledger
from dsv41_moe.adapter.status.report import RankReport
from dsv41_moe.kernels.faults import MEANINGS, tag_and_code
from dsv41_moe.kernels.refusal import Refusal

_POLL_SECONDS = 0.05


class Fault(NamedTuple):
    rank: int
    layer: str
    code: int

    def refusal(self) -> Refusal:
        meaning = MEANINGS.get(self.code, "an unknown code")
        return Refusal(
            f"fault {self.code} on rank {self.rank} in layer {self.layer}: {meaning}",
            "a step that the kernels could compute, before any of its tokens are sent",
            "restart the server, which serves nothing more and is about to exit",
        )


def _open(report: RankReport) -> Ledger | None:
    try:
        return Ledger.open(report.ledger) if report.ledger else None
    except OSError as error:
        raise Refusal(
            f"the fault word of rank {report.rank} is out of this process's reach: {error}",
            "all of a server's processes on one host, under one user and in one PID namespace",
            f"start them in one container, or {WAY_BACK}",
        ) from None


class Board:
    """It is true if any rank has a layer of ours."""

    def __init__(self, reports: Sequence[RankReport] = ()) -> None:
        self.reports = {report.rank: report for report in reports}
        self.ledgers = {report.rank: ledger for report in reports if (ledger := _open(report))}

    def __bool__(self) -> bool:
        return bool(self.ledgers)

    def fault(self) -> Fault | None:
        """It covers each step whose tokens have reached the host: those waited for every rank."""
        for rank, ledger in self.ledgers.items():
            if word := ledger.fault():
                tag, code = tag_and_code(word)
                names = {layer.tag: layer.name for layer in self.reports[rank].converted()}
                return Fault(rank, names.get(tag, f"number {tag}"), code)
        return None

    def check(self) -> None:
        if fault := self.fault():
            raise fault.refusal()

    def hold(self, logger: Logger) -> None:
        """After a fault, stand still while the front end fails the requests, and then raise."""
        if not (fault := self.fault()):
            return
        logger.error("%s", fault.refusal())
        words, began = self.ledgers[fault.rank].words, time.monotonic()
        while self.fault() and time.monotonic() - began < words[LINGER_SECONDS]:
            time.sleep(_POLL_SECONDS)
        self.check()

    async def watch(self) -> AsyncIterator[Fault | None]:
        while True:
            yield self.fault()
            await asyncio.sleep(_POLL_SECONDS)
