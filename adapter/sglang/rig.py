"""SGLang's server with a probe in each scheduler. It takes the flags of `sglang.launch_server`."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.model_executor.model_runner import ModelRunner
from transformers import dynamic_module_utils

from dsv41_moe.adapter.drift.patch import Around, Function
from dsv41_moe.adapter.probe.agent import Probe
from dsv41_moe.adapter.probe.taps import Taps
from dsv41_moe.adapter.sglang import scheduler
from dsv41_moe.adapter.sglang.translate import name_of
from dsv41_moe.kernels.refusal import Refusal


def _buffers(holder: Any, name: str = "pool") -> Iterator[torch.Tensor]:
    """A pool of caches holds them in `buffer` attributes, or in further pools."""
    if isinstance(holder, torch.Tensor):
        if "buffer" in name:
            yield holder
    elif isinstance(holder, list | tuple):
        for part in holder:
            yield from _buffers(part, name)
    elif "pool" in name:
        for attribute, part in getattr(holder, "__dict__", {}).items():
            yield from _buffers(part, attribute)


def _tap_experts(taps: Taps) -> None:
    logits: list[torch.Tensor] = []

    def route(stock: Function, router: Any, *args: Any, **kwargs: Any) -> Any:
        logits[:] = [kwargs["router_logits"] if len(args) < 2 else args[1]]
        return stock(router, *args, **kwargs)

    def experts(stock: Function, layer: Any, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(stock, layer, tokens, *args, **kwargs)
        return taps.around(name_of(layer), tokens, logits[0], run)

    TopK.__call__ = Around(TopK.__call__, route)
    FusedMoE.forward_impl = Around(FusedMoE.forward_impl, experts)


def _sample(probe: Probe, stock: Function, output: Any, batch: Any, **options: Any) -> Any:
    probe.sample(output.next_token_logits, batch.input_ids, batch.positions)
    return stock(output, batch, **options)


def _load(stock: Function, runner: Any) -> None:
    stock(runner)
    taps, config = Taps(GroupCoordinator), runner.model_config
    _tap_experts(taps)
    heads = 1 if runner.use_mla_backend else config.get_total_num_kv_heads()
    probe = Probe(taps, runner.model, heads, lambda: _buffers(runner.token_to_kv_pool))
    runner.sample = partial(_sample, probe, runner.sample)


def _refuse_code(name: str, *_: Any, **__: Any) -> NoReturn:
    raise Refusal(
        f"SGLang would run the model's own code, for {name}",
        "an architecture that SGLang has, or your consent",
        "read that code, and then pass --engine-args=--trust-remote-code",
    )


def _bar_models_code() -> None:
    """For an architecture that it lacks, SGLang imports a model's code whether trusted or not."""
    if "--trust-remote-code" not in sys.argv:
        dynamic_module_utils.get_class_in_module = _refuse_code


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    _bar_models_code()
    ModelRunner.load_model = Around(ModelRunner.load_model, _load)
    scheduler.run_scheduler(*args, **kwargs)


def main() -> None:
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    scheduler.install_stand_ins()
    scheduler.meet_in_a_file()
    _bar_models_code()
    try:
        launch_server(prepare_server_args(sys.argv[1:]), run_scheduler_process_func=run_scheduler)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
