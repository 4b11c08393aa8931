"""Hooks in the process that takes SGLang's requests: what clients see of a fault."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from sglang.srt.managers.io_struct import AbortReq
from sglang.srt.managers.tokenizer_manager import ServerStatus, print_exception_wrapper
from sglang.srt.runtime_context import get_observability

from dsv41_moe.adapter.drift.inspection import PLUGIN_NAME, Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.sglang.target import TOKENIZER
from dsv41_moe.adapter.status import Board, Fault, RankReport, ranks
from dsv41_moe.kernels.refusal import Refusal

logger = logging.getLogger("sglang.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    front = Front(inspection)
    return {
        f"{TOKENIZER}:TokenizerManager.generate_request": front.generate,
        f"{TOKENIZER}:TokenizerManager.get_internal_state": front.join,
        f"{TOKENIZER}:SignalHandler.running_phase_sigquit_handler": front.quit,
    }


def _fail_requests(manager: Any, fault: Fault) -> None:
    reason = {
        "type": "abort",
        "message": str(fault.refusal()),
        "status_code": HTTPStatus.INTERNAL_SERVER_ERROR,
        "err_type": "InternalServerError",
    }
    for rid in [rid for rid, state in manager.rid_to_state.items() if state.dispatched]:
        manager.abort_request(rid)
        manager._handle_abort_req(AbortReq(rid=rid, finished_reason=reason))


async def _watch(manager: Any, board: Board) -> None:
    """Requests that come later wait on schedulers that stand still, and fail in their turn.

    If it raises, SGLang ends the server: nothing else tells it of a Ray actor's end.
    """
    status = None
    async for fault in board.watch():
        if fault:
            # The one status under which /health fails at once, and does not try to generate.
            status, manager.server_status = status or manager.server_status, ServerStatus.Starting
            _fail_requests(manager, fault)
        elif status:
            status, manager.server_status = None, status


class Front:
    """It asks for the ranks' reports ahead of its first request, which is the server's warm-up.

    That one channel reaches each of several front ends, from each of several replicas.
    """

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._boards: WeakKeyDictionary[Any, Board] = WeakKeyDictionary()

    def _open(self, answers: list[Any]) -> Board:
        if None in answers:
            raise ranks.absent("a scheduler")
        reports = msgspec.convert([*chain(*answers)], list[RankReport])
        ranks.require_one_server(reports, "the front end", self._inspection.identity())
        return Board(reports)

    async def join(self, stock: Function, manager: Any) -> Any:
        states = await stock(manager)
        answers = [state.pop(PLUGIN_NAME, None) for state in states]
        if manager not in self._boards:
            try:
                board = self._boards[manager] = self._open(answers)
            except Refusal as refusal:
                logger.error("%s", refusal)
                asyncio.get_running_loop().call_soon(_exit)
                raise
            board.follow()
            if get_observability().enable_metrics:
                from dsv41_moe.adapter.status.metrics import mirror  # once SGLang has set its mode

                mirror(board)  # for the schedulers of other hosts, and for Ray's
            if board:
                watch = print_exception_wrapper(partial(_watch, manager, board))
                manager.asyncio_tasks.add(asyncio.create_task(watch))
        return states

    async def generate(
        self, stock: Function, manager: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        if manager not in self._boards:
            await manager.get_internal_state()
        async with aclosing(stock(manager, *args, **kwargs)) as answers:
            async for answer in answers:
                yield answer

    def quit(self, stock: Function, *args: Any, **kwargs: Any) -> None:
        """SGLang kills itself. A container's first process survives that, and exits with 0."""
        try:
            stock(*args, **kwargs)
        finally:
            if any(board.fault() for board in self._boards.values()):
                _exit()


def _exit() -> None:
    raise SystemExit(1)
