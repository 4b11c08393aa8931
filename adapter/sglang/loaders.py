"""Load one layer through its model's own loader."""

from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import ModuleList

from dsv41_moe.adapter.checkpoints import Named, as_deepseek, as_gpt_oss, by_expert, shell
from dsv41_moe.adapter.engine import LayerShape, Weights


def _model(layer: Any) -> Any:
    return shell(layers=ModuleList([shell(mlp=shell(experts=layer))]), start_layer=0, end_layer=1)


def _nothing(*_: Any, **__: Any) -> None:
    """For the steps of a loader that concern attention."""


def deepseek_tensors(weights: Weights) -> Named:
    """In the types that its checkpoints have, since a loader's copy converts values."""
    for name, tensor in as_deepseek(weights, "scale"):
        yield name, tensor.view(torch.float8_e8m0fnu if name.endswith("scale") else torch.int8)


def _load_deepseek(layer: Any, shape: LayerShape, weights: Weights) -> None:
    from sglang.srt.models.deepseek_v4 import DeepseekV4ForCausalLM

    shell(
        DeepseekV4ForCausalLM,
        model=_model(layer),
        config=SimpleNamespace(n_routed_experts=shape.experts, num_hidden_layers=1),
        quant_config=layer.quant_config,
        num_fused_shared_experts=0,
        pp_group=SimpleNamespace(is_first_rank=True, is_last_rank=True),
        wo_a_fp8=True,
        post_load_weights=_nothing,
        _prewarm_mhc_kernels=_nothing,
    ).load_weights(deepseek_tensors(weights))


def _load_gpt_oss(layer: Any, shape: LayerShape, weights: Weights) -> None:
    from sglang.srt.models.gpt_oss import GptOssForCausalLM

    config = SimpleNamespace(num_local_experts=shape.experts, intermediate_size=shape.intermediate)
    model = shell(GptOssForCausalLM, model=_model(layer), config=config)
    model._is_on_this_pp_rank = lambda _: True
    model._load_mxfp4_experts_weights(as_gpt_oss(weights))


def _load_plain(layer: Any, shape: LayerShape, weights: Weights) -> None:
    from sglang.srt.models.granitemoe import granitemoe_load_split_experts

    mapping = layer.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", shape.experts)
    parameters = dict(shell(experts=layer).named_parameters())
    list(granitemoe_load_split_experts(by_expert(weights, "experts."), mapping, parameters))


def load(layer: Any, shape: LayerShape, weights: Weights) -> None:
    """Hand the whole of a layer's checkpoint to this rank, which takes its share."""
    loaders = {"gpt-oss": _load_gpt_oss, "plain": _load_plain}
    loaders.get(shape.family, _load_deepseek)(layer, shape, weights)
