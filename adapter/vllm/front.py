"""Hooks in the process that takes vLLM's requests: metrics, and what clients see of a fault."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY
from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine.exceptions import EngineDeadError

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.status import Board, decode_reports, ranks
from dsv41_moe.adapter.status.metrics import FOLDER_VARIABLE, Collector, mirror
from dsv41_moe.adapter.vllm.target import ASYNC_LLM, LAUNCHER, LLM_ENGINE, QUESTION
from dsv41_moe.kernels.refusal import Refusal


def hooks(inspection: Inspection) -> Hooks:
    front = Front(inspection)
    return {
        f"{ASYNC_LLM}:AsyncLLM.get_supported_tasks": front.join_async,
        f"{ASYNC_LLM}:AsyncLLM.check_health": front.check_health,
        f"{LLM_ENGINE}:LLMEngine.get_supported_tasks": front.join,
        f"{LLM_ENGINE}:LLMEngine.step": front.step,
        f"{LAUNCHER}:NoSignalServer.shutdown": front.shut_down,
    }


async def _fail_requests(board: Board, processor: Any, resources: Any) -> None:
    """Those that come later wait on a core that stands still, and fail in their turn."""
    try:
        async for fault in board.watch():
            if resources.engine_dead:
                return
            if fault:
                error = GracefulHTTPError(str(fault.refusal()), HTTPStatus.INTERNAL_SERVER_ERROR)
                processor.propagate_error(error)
    except Refusal:
        await asyncio.to_thread(resources)  # the clean-up that follows the death of a core


@contextmanager
def _asking() -> Iterator[None]:
    """A core that is not hooked passes the question to its workers, which have no such method."""
    try:
        yield
    except Exception as error:
        if QUESTION in str(error):
            raise ranks.absent("the engine core") from error
        raise


class Front:
    """Every front end asks its engine for the supported tasks before it serves."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._boards: WeakKeyDictionary[Any, Board] = WeakKeyDictionary()
        self._collector = Collector()
        REGISTRY.register(self._collector)
        self._tasks: set[asyncio.Task[None]] = set()

    def _open(self, engine: Any, answers: list[str]) -> Board:
        reports = decode_reports(*answers)
        ranks.require_one_server(reports, "the front end", self._inspection.identity())
        board = self._boards[engine] = Board(reports)
        board.follow()
        return board

    def join(self, stock: Function, engine: Any) -> Any:
        if engine not in self._boards:
            with _asking():
                answers = engine.collective_rpc(QUESTION)
            self._open(engine, answers)
        return stock(engine)

    async def join_async(self, stock: Function, engine: Any) -> Any:
        if engine not in self._boards:
            with _asking():
                answers = await engine.collective_rpc(QUESTION)
            board = self._open(engine, answers)
            self._export(board)
            if board:
                parts = engine.output_processor, engine.engine_core.resources
                self._tasks.add(task := asyncio.create_task(_fail_requests(board, *parts)))
                task.add_done_callback(self._tasks.discard)
        return await stock(engine)

    def step(self, stock: Function, engine: Any) -> Any:
        try:
            return stock(engine)
        except EngineDeadError:
            self._boards.get(engine, Board()).check()
            raise

    async def check_health(self, stock: Function, engine: Any) -> None:
        if self._boards.get(engine, Board()).fault():
            raise EngineDeadError
        await stock(engine)

    def _export(self, board: Board) -> None:
        """Several API servers share files, and a scrape then reads those alone."""
        if FOLDER_VARIABLE in os.environ:
            mirror(board)
        else:
            self._collector.board = board

    async def shut_down(self, stock: Function, *args: Any, **kwargs: Any) -> None:
        """vLLM's server exits with 0 when its engine has died."""
        await stock(*args, **kwargs)
        for board in self._boards.values():
            board.check()
