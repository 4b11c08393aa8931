"""A worker extension for a vLLM that is timed. Importing it brings in our dummy weights."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from dsv41_moe.adapter.drift.patch import Around, Function
from dsv41_moe.adapter.vllm import dummy
from dsv41_moe.adapter.vllm.formats import is_mxfp4
from dsv41_moe.adapter.vllm.standalone import kernels_name


def _load_dummy(stock: Function, loader: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(loader, model, *args, **kwargs)
    dummy.fill(model)


DummyModelLoader.load_weights = Around(DummyModelLoader.load_weights, _load_dummy)


class Extension:
    """Methods that vLLM adds to a worker."""

    def dsv41_moe_kernels(self: Any) -> list[str]:
        runners = (each for each in self.get_model().modules() if isinstance(each, MoERunner))
        methods = (runner.routed_experts.quant_method for runner in runners)
        return [kernels_name(method) for method in methods if is_mxfp4(method)]

    def dsv41_moe_start_counting(self) -> None:
        """Count the routes of eager calls from now on, which makes them slow."""
        self._dsv41_moe_loads: dict[Any, torch.Tensor] = {}

        def count(stock: Function, runner: Any, **call: Any) -> Any:
            inputs = {name: call[name] for name in ("hidden_states", "router_logits", "input_ids")}
            _, ids = runner.router.select_experts(**inputs, topk_indices_dtype=torch.int32)
            loads = ids[ids >= 0].cpu().bincount(minlength=runner.moe_config.num_experts)
            self._dsv41_moe_loads[runner] = self._dsv41_moe_loads.get(runner, 0) + loads
            return stock(runner, **call)

        MoERunner._apply_quant_method = Around(MoERunner._apply_quant_method, count)

    def dsv41_moe_counts(self) -> list[list[int]]:
        return [loads.tolist() for loads in self._dsv41_moe_loads.values()]
