"""Dummy weights under which a model routes as a trained one does, whatever its kernels."""

import zlib
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import MoERunner

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.vllm.formats import is_mxfp4

_EMBEDDING_STD = 2.0**14
"""So large that no layer's output moves the residual stream. A token then decides its routes
alone, and kernels that round differently still do the same work."""
_NORMS = ("ffn_norm", "post_attention_layernorm")
_EMBEDDINGS = ("embed_tokens", "embedding")
_MOST_POPULAR = 0.4
"""The largest share of all tokens that one expert is meant to get."""


def _seeded(name: str, tensor: torch.Tensor) -> torch.Generator:
    """By name, since the padding, and so the count of earlier draws, depends on the kernels."""
    return torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))


def _fill_router(weight: torch.Tensor, top_k: int, generator: torch.Generator) -> None:
    """Size each expert's row so that its logit passes 1 as often as its popularity says."""
    experts, hidden = weight.shape
    noise = torch.randn(experts, device=weight.device, dtype=torch.float32, generator=generator)
    shares = (top_k * (workload.SKEW * noise).softmax(0)).clamp(1e-6, _MOST_POPULAR)
    # On the host, since a GPU would compile this operator first.
    deviations = -1 / torch.special.ndtri(shares.cpu()).to(weight.device)
    weight.normal_(std=hidden**-0.5, generator=generator).mul_(deviations[:, None])


def _fill_experts(layer: Any, generator: torch.Generator) -> None:
    """As in the benchmark of single layers. Padding is zero, as after loading a checkpoint."""
    moe = layer.moe_config
    hidden, width = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    for scales in (layer.w13_weight_scale, layer.w2_weight_scale):
        scales.data.view(torch.uint8).random_(*workload.SCALE_BYTES, generator=generator)
    codes_name = "weight_packed" if hasattr(layer, "w2_weight_packed") else "weight"
    w13, w2 = (
        getattr(layer, f"{projection}_{codes_name}").data.view(torch.uint8).zero_()
        for projection in ("w13", "w2")
    )
    in_turns = moe.activation.value == "swigluoai"
    gate_up = w13[:, : 2 * width] if in_turns else w13.unflatten(1, (2, -1))[:, :, :width]
    for codes in (gate_up[..., : hidden // 2], w2[:, :hidden, : width // 2]):
        codes.random_(0, 256, generator=generator)


def fill(model: torch.nn.Module) -> None:
    """After vLLM's dummy loader, and before the weights are converted."""
    for name, module in model.named_modules():
        weight: Any = getattr(module, "weight", None)
        if name.endswith(_NORMS):
            weight.data.fill_(1)
        elif name.endswith(_EMBEDDINGS) and getattr(weight, "dtype", None) == torch.bfloat16:
            weight.data.normal_(std=_EMBEDDING_STD, generator=_seeded(name, weight))
        elif isinstance(runner := getattr(module, "experts", None), MoERunner):
            layer = runner.routed_experts
            for router in (getattr(module, part, None) for part in ("gate", "router")):
                if router is not None:
                    top_k = layer.moe_config.experts_per_token
                    _fill_router(router.weight.data, top_k, _seeded(name, router.weight))
            # Under online quantisation, the dummy loader has converted them already.
            if is_mxfp4(layer.quant_method) and not layer.quant_method.uses_meta_device:
                _fill_experts(layer, _seeded(name, layer.w2_weight_scale))
