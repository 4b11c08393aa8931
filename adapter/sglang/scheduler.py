"""The scheduler process of an engine that our commands start, which says what it converted."""

import os
import threading
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.managers import scheduler
from tqdm import tqdm

from dsv41_moe.adapter.drift.inspection import PLUGIN_NAME
from dsv41_moe.adapter.engine import where_it_runs
from dsv41_moe.adapter.status import ModelReport, ranks


def install_stand_ins() -> None:
    if not where_it_runs()["gpu"]:
        from dsv41_moe.adapter.sglang import cpu

        cpu.install()


def meet_in_a_file() -> None:
    """Or the ranks would meet at a store of torch's, which listens on every interface."""
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = Path(mkdtemp(), "ranks").as_uri()


def _leave_dense_layers() -> None:
    """The trained demo has only its experts in MXFP4, and SGLang raises for the other layers."""
    stock = Mxfp4Config.get_quant_method

    def get_quant_method(config: Any, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod()
        return stock(config, layer, prefix) if isinstance(layer, FusedMoE) else None

    Mxfp4Config.get_quant_method = get_quant_method


def _report_when_ready() -> None:
    stock = scheduler.Scheduler.get_init_info

    def get_init_info(self: Any) -> Any:
        return stock(self) | {PLUGIN_NAME: ranks.gather()}

    scheduler.Scheduler.get_init_info = get_init_info


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    tqdm.set_lock(threading.RLock())  # SGLang kills this process, which would leak a semaphore
    install_stand_ins()
    _leave_dense_layers()
    _report_when_ready()
    scheduler.run_scheduler_process(*args, **kwargs)


class ReportingEngine(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)

    def __init__(self, **arguments: Any) -> None:
        install_stand_ins()
        meet_in_a_file()
        super().__init__(**arguments)

    def reports(self) -> list[ModelReport]:
        """One for each rank, or none if the plugin is turned off."""
        reports = self._scheduler_init_result.scheduler_infos[0][PLUGIN_NAME]
        return [report.models[0] for report in reports]
