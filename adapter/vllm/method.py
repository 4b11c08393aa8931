"""Our quantisation method, which puts our kernels behind vLLM's expert layer."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization import mxfp4

from dsv41_moe.adapter.layer import Layer, Obstacle, hand_over, on_every_rank, refusal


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
    """What our methods put in place of the stock behaviour."""

    supports_pre_processed_weights = False
    supports_eplb = False
    # vLLM reads these at each call, and would ask the modular kernel for them.
    is_monolithic = False
    mk_can_overlap_shared_experts = False
    topk_indices_dtype = None

    def __init__(self, moe: Any, layer: Layer) -> None:
        super().__init__(moe)
        self.claimed = layer

    def maybe_roundup_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.claimed.spec.hidden, self.claimed.spec.intermediate

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        self.claimed.mark_unloaded(layer.w13_weight_scale.data, layer.w2_weight_scale.data)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return mxfp4_w4a16_moe_quant_config(layer.w13_weight_scale, layer.w2_weight_scale)

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = self.claimed.convert(
            (layer.w13_weight, layer.w13_weight_scale, layer.w2_weight, layer.w2_weight_scale),
            (getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)),
            layer.expert_map,
            self._on_every_rank,
        )
        hand_over(layer, packed, {"codes": "weight", "residuals": "weight_scale"})
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = modular_kernel.FusedMoEKernel(
            maybe_make_prepare_finalize(self.moe, config, allow_new_interface=True),
            Dsv41Experts(self.moe, config, self.claimed),
        )

    def _on_every_rank(self, condition: bool) -> bool:
        alone = self.moe.tp_size * self.moe.ep_size == 1
        return condition if alone else on_every_rank(get_tp_group(), condition)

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

        With no all-to-all backend it has nothing to prepare or finalize, and the shared experts
        are the runner's to run.
        """
        parameters = layer._parameters  # a module's attributes take a microsecond each
        held = parameters["w13_weight"], parameters["w2_weight"]
        return self.claimed.run(x, topk_ids, topk_weights, None, held)
