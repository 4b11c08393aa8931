"""Seeded weights and calls, and what they should give."""

from typing import Literal

import torch

from dsv41_moe.adapter.engine import LayerShape, Routed, Weights
from dsv41_moe.kernels.moe import Activation, Backend, Experts
from dsv41_moe.kernels.moe.mxfp4 import dequantize
from dsv41_moe.kernels.plans import GROUP, Precision

SHAPES = {
    "v41-tp4": LayerShape("deepseek", 384, 5120, 576, 6),
    "v41-tp8": LayerShape("deepseek", 384, 5120, 288, 6),
    "v4-tp4": LayerShape("deepseek", 256, 4096, 512, 6),
    "oss120": LayerShape("gpt-oss", 128, 2880, 2880, 4),
}
ROWS = (1, 6, 24, 96, 384, 1024, 4096, 8192)
ACTIVATIONS = {
    "deepseek": Activation(10.0),
    "deepseek-v4": Activation(10.0),
    "gpt-oss": Activation(7.0, 1.702, 1.0),
    "plain": Activation(),
}
SCALE_BYTES = 118, 122
"""The bounds of a random scale, the upper one excluded."""
SKEW = 1.3
"""The standard deviation of the log of an expert's popularity."""
Routing = Literal["skewed", "uniform", "few"]
_CERTAIN = 64
"""A lead in the logits that no token's noise makes up."""


def make_weights(shape: LayerShape, device: str, seed: int = 1) -> Weights:
    """Uniform codes, under scales that keep activations near 1 at real models' widths."""
    shape, generator = shape.own(), torch.Generator(device).manual_seed(seed)
    tensors, biases = [], []
    for rows, columns in (
        (2 * shape.intermediate, shape.hidden),
        (shape.hidden, shape.intermediate),
    ):
        for width, low, high in ((columns // 2, 0, 256), (columns // GROUP, *SCALE_BYTES)):
            tensor = torch.empty(shape.experts, rows, width, dtype=torch.uint8, device=device)
            tensors.append(tensor.random_(low, high, generator=generator))
        if shape.family == "gpt-oss":
            bias = torch.empty(shape.experts, rows, dtype=torch.bfloat16, device=device)
            biases.append(bias.normal_(std=0.3, generator=generator))
    return Weights(*tensors, *biases)


def convert(
    shape: LayerShape, weights: Weights, precision: Precision, backend: Backend | Literal["auto"]
) -> Experts:
    """With no engine. It uses the weights up."""
    return Experts.from_mxfp4(
        **weights._asdict(),
        top_k=shape.top_k,
        activation=ACTIVATIONS[shape.family],
        precision=precision,
        backend=backend,
    )


def _popularity(shape: LayerShape, routing: Routing, generator: torch.Generator) -> torch.Tensor:
    """Each expert's logit. Under `few`, all tokens pick the same experts, of this process's."""
    logits = torch.empty(shape.experts, device=generator.device)
    logits.normal_(std=SKEW, generator=generator)
    if routing == "skewed":
        return logits
    favoured = logits[: max(shape.own().experts, shape.top_k)].topk(shape.top_k).indices
    return logits.zero_().index_fill_(0, favoured, _CERTAIN if routing == "few" else 0)


def make_calls(
    shape: LayerShape, rows: int, device: str, routing: Routing = "skewed"
) -> list[Routed]:
    """Calls that each favour other experts, and enough of them to push weights out of L2."""
    generator = torch.Generator(device).manual_seed(rows)

    def empty(*size: int) -> torch.Tensor:
        return torch.empty(size, device=device)

    calls = []
    for _ in range(24 if rows <= 24 else 6 if rows <= 1024 else 3):
        popularity = _popularity(shape, routing, generator)
        gumbel = -empty(rows, shape.experts).exponential_(generator=generator).log()
        chosen, ids = (popularity + gumbel).topk(shape.top_k)
        chosen = chosen.bfloat16()
        # A kernel that does its own top-k must meet no tie.
        logits = chosen.new_full((rows, shape.experts), -1e4).scatter_(1, ids, chosen)
        tokens = empty(rows, shape.hidden).normal_(generator=generator).bfloat16()
        calls.append(Routed(tokens, ids.int(), chosen.float().softmax(-1), logits))
    return calls


def own_routes(shape: LayerShape, call: Routed) -> torch.Tensor:
    """The ids of the routes that lead to this process's experts."""
    return call.topk_ids[call.topk_ids < shape.own().experts]


def expected(shape: LayerShape, weights: Weights, call: Routed) -> torch.Tensor:
    """The layer in float32, from the checkpoint's bytes."""
    activation = ACTIVATIONS[shape.family]
    total = torch.zeros_like(call.tokens, dtype=torch.float32)
    for expert in own_routes(shape, call).unique().tolist():
        w13, w13_scale, w2, w2_scale = (
            tensor[expert] for tensor in weights[:4] if tensor is not None
        )
        w13_bias, w2_bias = (0 if bias is None else bias[expert] for bias in weights[4:])
        tokens, slots = torch.where(call.topk_ids == expert)
        gate_up = call.tokens[tokens].float() @ dequantize(w13, w13_scale).T + w13_bias
        down = activation(*gate_up.chunk(2, -1)) @ dequantize(w2, w2_scale).T + w2_bias
        total.index_add_(0, tokens, down * call.topk_weights[tokens, slots, None])
    return total * shape.routed_scale


def error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """Relative L2."""
    return float((got.float() - wanted).norm() / wanted.norm().clamp(min=torch.finfo().tiny))
