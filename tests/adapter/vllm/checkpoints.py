"""Small checkpoints in real formats, on disk, and the MXFP4 weights that each stands for."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tests import oracle
from tests.adapter import configs
from tests.adapter.configs import changed, quantized

HIDDEN = 128
PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
MLP = "model.layers.0.mlp.experts"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _by_expert(prefix, projections, suffix, gate_up, down):
    stacks = zip(projections, (*gate_up.chunk(2, 1), down), strict=True)
    return {
        f"{prefix}.{expert}.{projection}.{suffix}": tensor
        for projection, stack in stacks
        for expert, tensor in enumerate(stack)
    }


def _mxfp4(tensors, prefix=MLP, projections=PROJECTIONS, codes="weight"):
    named = partial(_by_expert, prefix, projections)
    scales = named("weight_scale", tensors["w13_scale"], tensors["w2_scale"])
    return named(codes, tensors["w13"], tensors["w2"]) | scales


def _deepseek(tensors):
    def named(suffix, part, dtype):
        stacks = (tensors[f"{projection}{part}"].view(dtype) for projection in ("w13", "w2"))
        return _by_expert("layers.0.ffn.experts", NUMBERED, suffix, *stacks)

    return named("weight", "", torch.int8) | named("scale", "_scale", torch.float8_e8m0fnu)


def _quark_gpt_oss(tensors):
    """Gate and up rows take turns, and activations have static scales."""
    named = {}
    for suffix, part in (("weight", ""), ("weight_scale", "_scale"), ("bias", "_bias")):
        gate_up = torch.stack(tensors[f"w13{part}"].chunk(2, 1), 2).flatten(1, 2)
        for projection, stack in (("gate_up_proj", gate_up), ("down_proj", tensors[f"w2{part}"])):
            for expert, tensor in enumerate(stack):
                named[f"{MLP}.{expert}.{projection}.{suffix}"] = tensor
                named[f"{MLP}.{expert}.{projection}.input_scale"] = torch.tensor(0.01)
    return named


def _bf16(weights):
    return _by_expert(MLP, PROJECTIONS, "weight", *weights)


def _fp8(weights):
    codes = ((stack * 64).to(torch.float8_e4m3fn) for stack in weights)
    scales = (torch.full_like(stack[:, ::128, ::128], 1 / 64).float() for stack in weights)
    named = partial(_by_expert, MLP, PROJECTIONS)
    return named("weight", *codes) | named("weight_scale_inv", *scales)


def _rounded(weights):
    """Codes and scale bytes by vLLM's rule. A group's peak is scaled into [3.5, 7), and each
    value goes to the nearest code, or to the even one of two."""
    groups = weights.double().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 3.5).log2().floor().clamp(min=-127)
    distances = ((groups / 2**exponents).abs()[..., None] - E2M1).abs()
    nibbles = (distances + 1e-9 * (torch.arange(8) % 2)).argmin(-1) + 8 * (groups < 0)
    low, high = nibbles.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return (low + 16 * high).byte(), (exponents[..., 0] + 127).byte()


class Case(NamedTuple):
    config: dict
    experts: int
    intermediate: int
    named: Callable
    """From the weights to a checkpoint's tensors."""
    activation: tuple = oracle.SWIGLU
    flags: dict = {}  # noqa: RUF012 (a field's default)
    variables: dict = {}  # noqa: RUF012

    def write(self, folder, shards=1, seed=0, drop=None):
        """Returns the oracle's tensors, for experts that are split in so many shards."""
        if self.named in (_bf16, _fp8):
            weights, tensors = self._unrounded(shards, seed)
        else:
            bias = self.activation is oracle.GPT_OSS and self.named is _quark_gpt_oss
            sizes = self.experts, HIDDEN, self.intermediate
            weights = tensors = oracle.checkpoint(*sizes, bias=bias, seed=seed)
            tensors["w13_scale"] += 3  # well into every limit and soft cap
        named = {name: t.clone() for name, t in self.named(weights).items() if name != drop}
        folder.mkdir(parents=True)
        save_file(named, folder / "model.safetensors")
        config = changed(self.config, num_hidden_layers=1, dtype="bfloat16")
        (folder / "config.json").write_text(json.dumps(config))
        return tensors

    def _unrounded(self, shards, seed):
        """A shard that is not whole groups is rounded with zeros after it."""
        generator, width = torch.Generator().manual_seed(seed), self.intermediate
        w13, w2 = (
            (torch.randn(self.experts, *size, generator=generator) / 8).bfloat16()
            for size in ((2 * width, HIDDEN), (HIDDEN, width))
        )
        if self.named is _fp8:
            w13, w2 = ((stack * 64).to(torch.float8_e4m3fn).bfloat16() / 64 for stack in (w13, w2))

        def padded(stack):
            split = stack.unflatten(-1, (-1, width // shards))
            return torch.nn.functional.pad(split, (0, -split.shape[-1] % 32)).flatten(-2)

        rounded = *_rounded(padded(w13.mT).mT), *_rounded(padded(w2))
        return (w13, w2), dict(zip(("w13", "w13_scale", "w2", "w2_scale"), rounded, strict=True))


def _qwen3(name, named=_mxfp4, intermediate=192, **options):
    config = configs.QWEN3 if name is None else quantized(configs.QWEN3, name)
    experts = 4 if named in (_bf16, _fp8) else 8  # a CPU rounds slowly
    sizes = {"hidden_size": HIDDEN, "num_experts": experts, "num_experts_per_tok": 3}
    config = changed(config, moe_intermediate_size=intermediate, **sizes)
    return Case(config, experts, intermediate, named, **options)


def _narrow(config, **more):
    return changed(config, **{"hidden_size": HIDDEN, "moe_intermediate_size": 64} | more)


_packed = partial(_mxfp4, codes="weight_packed")
_ONLY_EXPERTS = {"quantization_config": {"moe": "mxfp4"}}
_GPT_OSS = changed(configs.SMALL_GPT_OSS, hidden_size=HIDDEN, num_experts_per_tok=3)
CASES = {
    "deepseek-v4-pro": Case(_narrow(configs.DEEPSEEK_V4_PRO), 384, 64, _deepseek, oracle.DEEPSEEK),
    "kimi-k3": Case(
        _narrow(configs.KIMI_K3, hidden_size=2 * HIDDEN, routed_expert_hidden_size=HIDDEN),
        896,
        64,
        partial(
            _packed,
            prefix="language_model.model.layers.0.block_sparse_moe.experts",
            projections=NUMBERED,
        ),
        oracle.KIMI,
    ),
    "mimo": Case(_narrow(configs.MIMO), 256, 64, _mxfp4),
    "minimax-m3": Case(
        quantized(configs.MINIMAX_M3, "quark-a4")
        | {"hidden_size": HIDDEN, "intermediate_size": 64, "num_local_experts": 8},
        8,
        64,
        partial(_mxfp4, prefix="model.layers.0.block_sparse_moe.experts", projections=NUMBERED),
        oracle.GPT_OSS,
    ),
    "mxfp4": _qwen3("mxfp4"),
    "compressed-tensors": _qwen3("compressed-tensors", _packed),
    "compressed-tensors-a8": _qwen3("compressed-tensors-a8", _packed),
    "compressed-tensors-a4": _qwen3("compressed-tensors-a4", _packed),
    "inc": _qwen3("inc", _packed),
    "quark": _qwen3("quark"),
    "quark-a4": _qwen3("quark-a4"),
    "quark-gpt-oss": Case(quantized(_GPT_OSS, "quark-a8"), 8, 160, _quark_gpt_oss, oracle.GPT_OSS),
    "online": _qwen3(
        None,
        _bf16,
        64,
        flags={"quantization": "mxfp4", "quantization_config": {"ignore": ["*.gate"]}},
    ),
    "online-padded": _qwen3(None, _bf16, 96, flags=_ONLY_EXPERTS),
    "online-a8": _qwen3(
        None,
        _bf16,
        64,
        flags={"quantization_config": {"moe": {"weight": "mxfp4", "activation": "mxfp8"}}},
    ),
    "online-from-fp8": _qwen3("fp8", _fp8, 256, flags=_ONLY_EXPERTS),
    "online-direct": _qwen3(
        None, _bf16, 64, flags=_ONLY_EXPERTS, variables={"VLLM_RELOAD_MODE": "direct"}
    ),
}
UNSERVED = {
    "online-gpt-oss": CASES["online"]._replace(config=_GPT_OSS | {"quantization_config": None}),
    "packed-gpt-oss": CASES["inc"]._replace(config=quantized(_GPT_OSS, "compressed-tensors")),
    "split-groups": _qwen3("compressed-tensors", _packed, 96),
}
