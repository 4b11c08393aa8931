"""Our quantisation method, which puts our kernels behind vLLM's expert layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar

import torch
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization import mxfp4

from dsv41_moe.adapter.layer import Layer, Obstacle, hand_over, on_every_rank, refusal


def sharing(moe: Any) -> Any:
    """The ranks that share a layer. vLLM's EP group spans data-parallel engines, EP or not."""
    return get_ep_group() if moe.dp_size > 1 else get_tp_group()


class Dsv41Experts(modular_kernel.FusedMoEExpertsModular):
    """The middle of vLLM's modular kernel, which the engine inspects and a model may call.

    Our kernels quantise, weight and sum for themselves.
    """

    expects_unquantized_inputs = True

    def __init__(self, moe_config: Any, quant_config: Any, layer: Layer) -> None:
        super().__init__(moe_config, quant_config)
        self._layer = layer

    @property
    def post_gemm2_hook(self) -> None:
        """Some models set this to take over the sum of experts, and would get ours unawares."""

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, _: Any) -> None:
        obstacle = Obstacle("its model sums the experts in a way of its own", "a weighted sum")
        raise refusal(self._layer.spec.name, obstacle)

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _never_searched(*_: Any) -> bool:
        """vLLM's backend search may not pick this class: only a claim leads here."""
        return False

    _supports_current_device = _supports_no_act_and_mul = _never_searched
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = _never_searched

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *rest: Any) -> tuple[Any, ...]:
        return (0,), (0,), (rows, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> None:
        self._layer.run(hidden_states, topk_ids, topk_weights, output, (w1, w2))


class Dsv41Method(mxfp4.FusedMoEMethodBase):
    """What our methods put in place of the stock behaviour.

    A format whose parameters are not `w13_weight`, `w13_weight_scale` and so on sets `names`. One
    whose parameters are not MXFP4 bytes overrides `checkpoint` and `mark_unloaded` too.
    """

    names: ClassVar[Mapping[str, str]] = {"codes": "weight", "residuals": "weight_scale"}
    """What follows `w13_` or `w2_` in the name of the parameter that each packed part replaces."""

    supports_pre_processed_weights = False
    supports_eplb = False
    # vLLM reads these at each call, and would ask the modular kernel for them.
    is_monolithic = False
    mk_can_overlap_shared_experts = False
    topk_indices_dtype = None

    def __init__(self, moe: Any, layer: Layer, *args: Any, **kwargs: Any) -> None:
        super().__init__(moe, *args, **kwargs)
        self.claimed = layer

    @cached_property
    def _held(self) -> Callable[[Any], tuple[torch.Tensor, torch.Tensor]]:
        """From a layer's `_parameters`, since a module's attributes take a microsecond each."""
        return itemgetter(f"w13_{self.names['codes']}", f"w2_{self.names['codes']}")

    def _parts(self, layer: Any, part: str) -> list[Any]:
        name = self.names.get(part, part)
        return [getattr(layer, f"{projection}_{name}", None) for projection in ("w13", "w2")]

    def checkpoint(self, layer: Any) -> Sequence[torch.Tensor]:
        """The loaded w13, its scales, w2 and its scales, as bytes that may be overwritten."""
        pairs = zip(self._parts(layer, "codes"), self._parts(layer, "residuals"), strict=True)
        return [parameter.data.view(torch.uint8) for pair in pairs for parameter in pair]

    def mark_unloaded(self, layer: Any) -> None:
        self.claimed.mark_unloaded(*self.checkpoint(layer)[1::2])

    def maybe_roundup_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.claimed.spec.hidden, self.claimed.spec.intermediate

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        self.mark_unloaded(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return mxfp4_w4a16_moe_quant_config(*self._parts(layer, "residuals"))

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = self.claimed.convert(
            self.checkpoint(layer),
            self._parts(layer, "bias"),
            layer.expert_map,
            self._on_every_rank,
        )
        hand_over(layer, packed, self.names)
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = modular_kernel.FusedMoEKernel(
            maybe_make_prepare_finalize(self.moe, config, allow_new_interface=True),
            Dsv41Experts(self.moe, config, self.claimed),
        )
        if self.moe.dp_size > 1 or self.moe.moe_parallel_config.use_all2all_kernels:
            self.apply = self._apply_modular  # type: ignore[method-assign]

    def _on_every_rank(self, condition: bool) -> bool:
        alone = self.moe.tp_size * self.moe.ep_size == 1
        return condition if alone else on_every_rank(sharing(self.moe), condition)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """Go around the modular kernel, which costs about as much host time as our launches.

        Where no token leaves its rank it has nothing to prepare or finalize, and the shared
        experts are the runner's to run.
        """
        return self.claimed.run(x, topk_ids, topk_weights, None, self._held(layer._parameters))

    def _apply_modular(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            *self._held(layer._parameters),
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            shared_experts,
            shared_experts_input,
        )
