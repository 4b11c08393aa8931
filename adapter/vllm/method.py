"""Our quantisation method, which puts our kernels behind vLLM's expert layer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, wraps
from inspect import signature
from operator import itemgetter
from typing import Any, ClassVar

import torch
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization import mxfp4
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from dsv41_moe.adapter.layer import Layer, Obstacle, hand_over, obstacles, on_every_rank, refusal
from dsv41_moe.adapter.vllm.modes import moves_tokens
from dsv41_moe.kernels.refusal import Refusal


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
        """It includes the standard one. A row whose ids are all -1 may hold anything."""
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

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
        lane = dbo_current_ubatch_id() if self._layer.spec.limits.lanes > 1 else 0
        self._layer.run(hidden_states, topk_ids, topk_weights, output, (w1, w2), lane)


class Dsv41Method(mxfp4.FusedMoEMethodBase):
    """What our methods put in place of the stock behaviour.

    A format whose parameters are not `w13_weight`, `w13_weight_scale` and so on sets `names`. One
    whose parameters are not MXFP4 bytes overrides `checkpoint` and `mark_unloaded` too.
    """

    names: ClassVar[Mapping[str, str]] = {"codes": "weight", "residuals": "weight_scale"}
    """What follows `w13_` or `w2_` in the name of the parameter that each packed part replaces."""

    supports_pre_processed_weights = False
    supports_eplb = True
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

    def loadable(self, layer: Any) -> dict[str, Any]:
        """The parameters that loaders fill, by the packed tensors that take their places."""
        return {
            f"{projection}_{part}": parameter
            for part in ("codes", "residuals", "bias")
            for projection, parameter in zip(("w13", "w2"), self._parts(layer, part), strict=True)
            if parameter is not None
        }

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
        if self.claimed.was_converted and not self.claimed.is_ready:
            # The audit raises a refusal again. Here it would cut this rank's part in an update
            # short, and leave the sender waiting, and other layers half loaded.
            with suppress(Refusal):
                self._convert(layer)
            hand_over(layer, self.claimed.packed(), self.names)
            return
        hand_over(layer, self._convert(layer), self.names)
        for parameter in self.loadable(layer).values():
            if loader := getattr(parameter, "weight_loader", None):
                parameter.weight_loader = self._guarded(layer, loader)
        self._make_kernel(layer)

    def _convert(self, layer: Any) -> dict[str, torch.Tensor]:
        weights, biases = self.checkpoint(layer), self._parts(layer, "bias")
        return self.claimed.convert(weights, biases, layer.expert_map, self._on_every_rank)

    def _guarded(self, layer: Any, loader: Callable[..., Any]) -> Callable[..., Any]:
        """Outside an update, a loader would write a checkpoint's bytes over converted ones."""
        bind = signature(loader).bind

        @wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            if self.claimed.is_ready:
                # A layer can be converted while other ranks' experts are still being read.
                expert = bind(*args, **kwargs).arguments.get("expert_id")
                if expert is None or layer._map_global_expert_id_to_local_expert_id(expert) >= 0:
                    raise refusal(self.claimed.spec.name, obstacles.RELOADING)
            return loader(*args, **kwargs)

        return load

    def _make_kernel(self, layer: Any) -> None:
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = kernel = modular_kernel.FusedMoEKernel(
            maybe_make_prepare_finalize(self.moe, config, allow_new_interface=True),
            Dsv41Experts(self.moe, config, self.claimed),
        )
        self.mk_can_overlap_shared_experts = kernel.can_overlap_shared_experts
        self.topk_indices_dtype = kernel.prepare_finalize.topk_indices_dtype()
        if moves_tokens(self.moe) or self.claimed.spec.limits.lanes > 1:
            self.apply = self._apply_modular  # type: ignore[method-assign]

    def keep_expert_map(self, layer: Any, old: torch.Tensor | None) -> None:
        """Move the contents of the layer's new map into the `old` one."""
        new, spec = layer.expert_map, self.claimed.spec
        sizes = [None if each is None else len(each) for each in (old, new)]
        if sizes[0] != sizes[1] or layer.local_num_experts != spec.experts:
            obstacle = Obstacle("its number of experts has changed", "as many as at start-up")
            self.claimed.close(obstacle)
            raise refusal(spec.name, obstacle)
        if old is not None:
            layer._expert_map = old.copy_(new)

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

        Where no token leaves its rank, and no calls overlap, it has nothing to prepare or finalize,
        and the shared experts are the runner's to run.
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
