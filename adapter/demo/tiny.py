"""A random two-layer gpt-oss, in which the experts decide the tokens."""

from pathlib import Path

import torch
from transformers import GptOssConfig, GptOssForCausalLM

from dsv41_moe.adapter.demo.model import DemoModel, greedy, save_mxfp4
from dsv41_moe.kernels.moe import mxfp4

_CANDIDATES, _PROMPT_TOKENS, _NEW_TOKENS = 128, 12, 6
# Standard deviations, times the root of the fan-in. Under a sharp router the last expert chosen
# weighs little, so it matters little if bf16 rounding swaps it for the next.
_GAINS = {"router.weight": 3.0, "gate_up_proj": 2.0, "lm_head.weight": 3.0, "o_proj.weight": 0.5}


def write_tiny(folder: Path, ranks: int = 1) -> DemoModel:
    cache_heads = max(2, ranks)  # gpt-oss needs one for each rank
    config = GptOssConfig(
        architectures=["GptOssForCausalLM"],
        num_hidden_layers=2,
        num_local_experts=8,
        num_experts_per_tok=4,
        hidden_size=256,
        intermediate_size=160,
        num_attention_heads=2 * cache_heads,
        num_key_value_heads=cache_heads,
        head_dim=64,
        sliding_window=32,  # past the answer: SGLang's Triton decode sees one token too few
        swiglu_limit=7.0,
        vocab_size=256,
        eos_token_id=1,
        pad_token_id=0,
    )
    model = GptOssForCausalLM(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, parameter in sorted(model.named_parameters()):
        if "norm" in name:
            tensors[name] = parameter.bfloat16()
            continue
        gain = next((gain for end, gain in _GAINS.items() if name.endswith(end)), 1.0)
        deviation = 0.3 if name.endswith("bias") else gain / config.hidden_size**0.5
        parameter.normal_(std=1.0 if "embed" in name else deviation, generator=generator)
        if name.endswith(("gate_up_proj", "down_proj")):
            codes, scales = mxfp4.quantize(parameter.mT.contiguous())
            parameter.copy_(mxfp4.dequantize(codes, scales).mT)
            tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"] = scales
        else:
            tensors[name] = parameter.bfloat16()
            parameter.copy_(tensors[name])
    save_mxfp4(folder, config.to_dict() | {"dtype": "bfloat16"}, tensors)

    # Of many prompts, take the one whose answer never repeats itself and is furthest from a tie.
    prompts = torch.randint(
        2, config.vocab_size, (_CANDIDATES, _PROMPT_TOKENS), generator=generator
    )
    answers, leads = greedy(model, prompts, _NEW_TOKENS)
    varied = answers.sort().values.diff().all(-1)
    clearest = (leads * varied).argmax()
    return DemoModel(folder, prompts[clearest].tolist(), answers[clearest].tolist())
