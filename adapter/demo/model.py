"""What the demo serves, and how transformers answers for it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file


class DemoModel(NamedTuple):
    folder: Path
    prompt: list[int]
    expected_tokens: list[int]
    """From transformers, in float32, on the same weights dequantised."""
    detokenize: Callable[[list[int]], str] | None = None


def save_mxfp4(folder: Path, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """Write a checkpoint whose experts are MXFP4."""
    config = config | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_file(tensors, folder / "model.safetensors")


@torch.no_grad()
def greedy(model: Any, prompts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each prompt's next `count` tokens, and the least by which one of them led its runner-up."""
    tokens, leads = prompts, []
    for _ in range(count):
        best = model(tokens, logits_to_keep=1).logits[:, -1].topk(2)
        tokens = torch.cat([tokens, best.indices[:, :1]], 1)
        leads.append(best.values[:, 0] - best.values[:, 1])
    return tokens[:, -count:], torch.stack(leads).amin(0)
