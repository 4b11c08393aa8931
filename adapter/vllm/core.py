"""Hooks in vLLM's engine core, which reads every rank's fault word ahead of a step's tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from vllm.logger import init_logger

from dsv41_moe.adapter.drift.actors import require_variables_from_driver
from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.status import Board, RankReport, ledger, ranks
from dsv41_moe.adapter.vllm.target import CORE, QUESTION, WATCHED

logger = init_logger("vllm.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    return {
        f"{CORE}:EngineCore._initialize_kv_caches": partial(_after_loading, inspection),
        f"{CORE}:EngineCore.collective_rpc": _answer,
    }


def _roll_call() -> Callable[[Any], bool]:
    """A local function travels as its code, and so runs in a worker that lacks the plugin too."""

    def answer(worker: Any) -> bool:
        try:
            from dsv41_moe.adapter.settings import enabled
        except ImportError:
            return False
        setattr(worker, WATCHED, True)
        return enabled()

    return answer


def _join(_: Any, core_host: str, front_elsewhere: bool, wait: bool) -> list[RankReport]:
    """Runs in each worker, which imports this module for it: so that must not import the core."""
    elsewhere = front_elsewhere or core_host != ledger.this_host()
    return ranks.with_relays(ranks.gather(wait=wait), read_elsewhere=elsewhere)


def _reports(core: Any, parallel: Any) -> list[RankReport]:
    """Of all data-parallel engines, whose workers are ranks of one world."""
    fronts = core.addresses.inputs if hasattr(core, "addresses") else ()
    front_elsewhere = any(not address.startswith("ipc:") for address in fronts)
    arguments = ledger.this_host(), front_elsewhere, parallel.data_parallel_size > 1
    reports: list[RankReport] = core.model_executor.collective_rpc(_join, args=arguments)[0]
    return reports


def _after_loading(inspection: Inspection, stock: Function, core: Any, config: Any) -> Any:
    parallel = config.parallel_config
    if not all(answers := core.model_executor.collective_rpc(_roll_call())):
        first = parallel.data_parallel_rank * len(answers)
        raise ranks.absent(f"rank {first + answers.index(False)}")
    caches = stock(core, config)  # whose warm-up waits for the other engines to load
    reports = _reports(core, parallel)
    ranks.require_one_server(reports, "the engine core", inspection.identity())
    setattr(core, QUESTION, msgspec.json.encode(reports).decode())
    board = Board(reports)
    board.ask()
    board.check()
    if board:
        if has_class(core, "coreactor"):
            require_variables_from_driver()
        # In the caller's own process, there is no front end to wait for.
        stop = partial(board.hold, logger) if has_class(core, "coreproc") else board.check
        # Both kinds of step run the last of these between a batch's result and the scheduler.
        for name in ("step", "step_with_batch_queue", "_process_aborts_queue"):
            setattr(core, name, partial(_after, stop, getattr(core, name)))
        if board.spans_hosts:
            core._process_aborts_queue = partial(_after, board.ask, core._process_aborts_queue)
    return caches


def _after(first: Callable[[], None], stock: Function) -> Any:
    first()
    return stock()


def _answer(stock: Function, core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """A front end's question has no need of the workers."""
    if method == QUESTION:
        return [getattr(core, QUESTION, "[]")]
    return stock(core, method, *args, **kwargs)
