"""Our quantisation method: the parameters that SGLang's loaders fill, in front of our kernels."""

from functools import partial
from typing import Any, NoReturn

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_parallel

from dsv41_moe.adapter.drift.inspection import PLUGIN_NAME
from dsv41_moe.adapter.layer import Layer, hand_over, obstacles, on_every_rank, refusal
from dsv41_moe.adapter.sglang.translate import name_of
from dsv41_moe.kernels.plans import GROUP

_UNIT_SCALE = 127


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_experts(dispatched: Any, weights: Any, config: Any) -> Any:
    """The pool's MXFP4 entry, and our runner's. `weights` must be what a layer of ours packed."""
    layer = config.layer
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, Dsv41Method):
        raise refusal("with no name" if layer is None else name_of(layer), obstacles.UNCONVERTED)
    tokens, routes = dispatched.hidden_states, dispatched.topk_output
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        # Not in place: the shared expert reads the input again.
        out = torch.empty_like(tokens, memory_format=torch.contiguous_format)
    held = weights.w13_weight, weights.w2_weight
    return StandardCombineInput(
        method.claimed.run(tokens, routes.topk_ids, routes.topk_weights, out, held)
    )


class Dsv41Core(DispatchMoeRunnerCore):
    """Under a backend of its own, SGLang routes in the standard way, and quantises nothing."""

    runner_backend = RegisteredMoeRunnerBackend(PLUGIN_NAME)

    def run_from_dispatch(self, dispatched: Any, weights: Any, config: Any, **_: Any) -> Any:
        return run_experts(dispatched, weights, config)


register_moe_runner_core(PLUGIN_NAME, Dsv41Core)


class Dsv41Method(FusedMoEMethodBase):
    """An FP8 checkpoint's experts are int8 with E8M0 `scale_inv`; an mxfp4 one's are bytes."""

    fuse_routed_scaling_factor_in_topk = True

    def __init__(self, claimed: Layer, *, in_fp8_checkpoint: bool) -> None:
        self.claimed = claimed
        self._scale, self._code_dtype, self._scale_dtype = (
            ("weight_scale_inv", torch.int8, torch.float8_e8m0fnu)
            if in_fp8_checkpoint
            else ("weight_scale", torch.uint8, torch.uint8)
        )

    def create_weights(self, layer: Any, *_: Any, weight_loader: Any, **__: Any) -> None:
        spec = self.claimed.spec
        for projection, rows, columns in (
            ("w13", 2 * spec.intermediate, spec.hidden),
            ("w2", spec.hidden, spec.intermediate),
        ):
            size = spec.experts, rows
            scales = torch.full((*size, columns // GROUP), _UNIT_SCALE, dtype=torch.uint8)
            tensors = {
                "weight": torch.zeros(*size, columns // 2, dtype=self._code_dtype),
                self._scale: scales.view(self._scale_dtype),
            }
            if layer.with_bias:
                tensors["weight_bias"] = torch.zeros(size, dtype=torch.bfloat16)
            for name, tensor in tensors.items():
                parameter: Any = torch.nn.Parameter(tensor, requires_grad=False)
                parameter.weight_loader, parameter.quant_method = weight_loader, "block"
                layer.register_parameter(f"{projection}_{name}", parameter)
        self.claimed.mark_unloaded(*self._bytes(layer)[1::2])
        # SGLang then turns down a weight update before it has written anything.
        layer._derived_weight_cache_error = str(refusal(spec.name, obstacles.RELOADING))

    def _bytes(self, layer: Any) -> list[torch.Tensor]:
        return [
            getattr(layer, f"{projection}_{name}").data.view(torch.uint8)
            for projection in ("w13", "w2")
            for name in ("weight", self._scale)
        ]

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.runner = MoeRunner(Dsv41Core.runner_backend, moe_runner_config)

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = self.claimed.convert(
            self._bytes(layer),
            (getattr(layer, "w13_weight_bias", None), getattr(layer, "w2_weight_bias", None)),
            self._expert_map(layer),
            partial(on_every_rank, get_parallel().tp_group),
        )
        names = {"codes": "weight", "residuals": self._scale, "bias": "weight_bias"}
        hand_over(layer, packed, names)
        for parameter in layer.parameters():
            parameter.weight_loader = self._refuse_reload

    def _expert_map(self, layer: Any) -> torch.Tensor | None:
        """Our sort looks ids up as it goes, where the dispatcher would launch four kernels."""
        if layer.moe_ep_size == 1:
            return None
        layer.dispatcher.skip_local_expert_mapping = True
        local = map(layer._map_global_expert_id_to_local_expert_id, range(layer.num_experts))
        return torch.tensor(list(local), dtype=torch.int32, device=layer.w2_weight.device)

    def _refuse_reload(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal(self.claimed.spec.name, obstacles.RELOADING)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.runner.run(dispatch_output, layer)
