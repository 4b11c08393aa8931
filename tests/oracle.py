"""Test inputs, and their answers in float64 from the checkpoint's bytes, by none of our code."""

import math

import torch

ERROR_BOUND = {"fp8": 0.06, "bf16": 0.004}
"""For tiny layers, whose errors average out less than the benchmark's."""
FROM_REFERENCE = {"fp8": 0.03, "bf16": 0.002}
"""Tensor cores sum in another order, and keep about 14 bits in FP8: that moves some roundings."""
SWIGLU, DEEPSEEK, GPT_OSS = (None, 1.0, 0.0), (10.0, 1.0, 0.0), (7.0, 1.702, 1.0)
KIMI = (*SWIGLU, 4.0, 25.0)
"""SiTU: the last two are the gate's beta and the up's."""


def checkpoint(experts, hidden, intermediate, *, bias=False, seed=0, device="cpu", spread=4):
    """Keyword arguments for `Experts.from_mxfp4`, with scales that keep activations near 2."""
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, rows, columns in (("w13", 2 * intermediate, hidden), ("w2", hidden, intermediate)):
        top = 128 - round(math.log2(columns) / 2)
        for key, width, low, high in ((name, 2, 0, 256), (f"{name}_scale", 32, top - spread, top)):
            empty = torch.empty(experts, rows, columns // width, dtype=torch.uint8, device=device)
            tensors[key] = empty.random_(low, high, generator=generator)
        if bias:
            empty = torch.empty(experts, rows, dtype=torch.bfloat16, device=device)
            tensors[f"{name}_bias"] = empty.normal_(generator=generator)
    return tensors


def inputs(rows, hidden, experts, top_k, *, seed=0, device="cpu"):
    """Tokens, ids and weights; the first experts are the most popular."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, hidden, generator=generator).bfloat16()
    logits = torch.randn(rows, experts, generator=generator) - torch.linspace(0, 3, experts)
    chosen, ids = logits.topk(top_k)
    return x.to(device), ids.int().to(device), chosen.softmax(-1).to(device)


def weights(codes, scales):
    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2).double()
    sign, exponent, mantissa = nibbles // 8, nibbles % 8 // 2, nibbles % 2
    magnitude = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
    factors = (scales.long() + 1023 - 127 << 52).view(torch.float64)
    return (1 - 2 * sign) * magnitude * factors.repeat_interleave(32, -1)


def fp8_in_groups(rows):
    """Rounded to E4M3 under a power-of-two scale for each 32 values."""
    groups = rows.unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(-2)


def layer(tensors, activation, x, ids, topk_weights, rounded=lambda rows: rows):
    limit, alpha, offset, *betas = activation

    def project(name, expert, rows):
        bias = tensors[f"{name}_bias"][expert].double() if f"{name}_bias" in tensors else 0
        matrix = weights(tensors[name][expert], tensors[f"{name}_scale"][expert])
        return rounded(rows) @ matrix.T + bias

    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[ids >= 0].unique().tolist():
        shares = torch.where(ids == expert, topk_weights.double(), 0).sum(1, keepdim=True)
        rows = (ids == expert).any(1)
        gate, up = project("w13", expert, x[rows].double()).chunk(2, 1)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        sigmoid = 1 / (1 + torch.exp(-alpha * gate))
        if betas:
            gate, up = betas[0] * (gate / betas[0]).tanh(), betas[1] * (up / betas[1]).tanh()
        activated = gate * sigmoid * (up + offset)
        total[rows] += shares[rows] * project("w2", expert, activated)
    return total


def error(got, wanted):
    """Relative L2."""
    return float((got.double() - wanted.double()).norm() / wanted.double().norm())
