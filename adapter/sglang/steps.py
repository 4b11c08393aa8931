"""Hooks in SGLang's schedulers, which read every rank's fault word ahead of a step's tokens."""

import logging
from typing import Any

import msgspec
import torch
from sglang.srt.runtime_context import get_device, get_observability, get_parallel

from dsv41_moe.adapter.drift.actors import require_variables_from_driver
from dsv41_moe.adapter.drift.inspection import PLUGIN_NAME, Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.sglang.target import SCHEDULER, STREAMER
from dsv41_moe.adapter.status import Board, ranks

logger = logging.getLogger("sglang.dsv41_moe")


def hooks(inspection: Inspection) -> Hooks:
    steps = Steps(inspection)
    return {
        f"{SCHEDULER}:Scheduler.get_init_info": steps.when_ready,
        f"{SCHEDULER}:Scheduler.get_internal_state": steps.answer,
        f"{SCHEDULER}:Scheduler.run_batch": steps.before_step,
        f"{SCHEDULER}:Scheduler.process_batch_result": steps.before_result,
        # 1.0 can send a decode step's tokens before it processes the result.
        f"{STREAMER}:SchedulerOutputStreamer.stream_output": steps.before_tokens,
    }


class Steps:
    """Of other hosts' ranks, only a scheduler that sends tokens asks, once a step."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._board = Board()
        self._asks = self._asked = self._pipelined = False

    def when_ready(self, stock: Function, scheduler: Any) -> Any:
        parallel = get_parallel()
        # Replicas share a front end and its metrics, so their ranks are numbered in a row.
        replica = 0 if parallel.attn_dp_size > 1 else parallel.dp_rank or 0
        first = replica * torch.distributed.get_world_size()
        reports = [
            msgspec.structs.replace(each, rank=first + each.rank)
            for each in ranks.with_relays(ranks.gather())
        ]
        rank = first + ranks.own_rank()
        ranks.require_one_server(reports, f"rank {rank}", self._inspection.identity())
        board = self._board = Board(reports)
        if board and get_device().use_ray:
            require_variables_from_driver()
        # A sender that hands tokens to a callback has no such attribute.
        sends = getattr(scheduler.ipc_channels.send_to_detokenizer, "socket", True) is not None
        self._asks, self._pipelined = sends and board.spans_hosts, parallel.pp_size > 1
        if self._asks:
            board.ask()
        board.check()  # the engine has warmed up
        if get_observability().enable_metrics:
            from dsv41_moe.adapter.status.metrics import mirror  # once SGLang has set its mode

            mirror(Board([report for report in reports if report.rank == rank]))
        return stock(scheduler)

    def answer(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        answer = stock(*args, **kwargs)
        answer.internal_state[PLUGIN_NAME] = msgspec.to_builtins([*self._board.reports.values()])
        return answer

    def before_step(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        self._board.hold(logger)
        return stock(*args, **kwargs)

    def before_tokens(self, stock: Function, *args: Any, **kwargs: Any) -> Any:
        if self._asks and not self._asked:
            self._board.ask()
        self._board.hold(logger)
        return stock(*args, **kwargs)

    def before_result(self, stock: Function, scheduler: Any, batch: Any, result: Any) -> Any:
        """Ahead of the prefix cache, too. SGLang is about to wait for the same work.

        A pipeline's loop has waited already, and its stream may hold a later batch's transfers.
        """
        if self._board:
            copied = getattr(result, "copy_done", None)
            if copied is not None:
                copied.synchronize()
            elif scheduler.device == "cuda" and not self._pipelined:
                torch.cuda.current_stream().synchronize()
        if self._asks and not getattr(result, "output_emitted", False):
            self._board.ask()
        self._board.hold(logger)
        self._asked = True
        try:
            return stock(scheduler, batch, result)
        finally:
            self._asked = False
