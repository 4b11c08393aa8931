"""Hooks in vLLM's engine core, which reads every rank's fault word ahead of a step's tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from vllm.logger import init_logger

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.settings import enabled
from dsv41_moe.adapter.status import Board, RankReport, ranks
from dsv41_moe.adapter.vllm.target import CORE, QUESTION, WATCHED

logger = init_logger("vllm.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    return {
        f"{CORE}:EngineCore._initialize_kv_caches": partial(_after_loading, inspection),
        f"{CORE}:EngineCore.collective_rpc": _answer,
    }


def _ask(worker: Any) -> list[RankReport] | None:
    """Runs in each worker, which imports this module for it: so that must not import the core."""
    setattr(worker, WATCHED, True)
    return ranks.gather() if enabled() else None


def _after_loading(inspection: Inspection, stock: Function, core: Any, config: Any) -> Any:
    answers = core.model_executor.collective_rpc(_ask)
    if None in answers:
        raise ranks.absent(f"rank {answers.index(None)}")
    reports = answers[0]
    ranks.require_one_server(reports, "the engine core", inspection.identity())
    setattr(core, QUESTION, msgspec.json.encode(reports).decode())
    board = Board(reports)
    caches = stock(core, config)
    board.check()  # the engine has warmed up
    if board:
        # In the caller's own process, there is no front end to wait for.
        stop = partial(board.hold, logger) if has_class(core, "coreproc") else board.check
        # Both kinds of step run the last of these between a batch's result and the scheduler.
        for name in ("step", "step_with_batch_queue", "_process_aborts_queue"):
            setattr(core, name, partial(_unless_faulted, stop, getattr(core, name)))
    return caches


def _unless_faulted(stop: Callable[[], None], stock: Function) -> Any:
    stop()
    return stock()


def _answer(stock: Function, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """A front end's question has no need of the workers."""
    if method == QUESTION:
        return [getattr(core, QUESTION, "[]")]
    return stock(core, method, *args, **kwargs)
