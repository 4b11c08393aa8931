"""IBM's trained Granite 3.1 1B-A400M, with its experts rounded to MXFP4."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, GraniteMoeForCausalLM

from dsv41_moe.adapter.demo.model import DemoModel, greedy, save_mxfp4
from dsv41_moe.adapter.files import cache_folder
from dsv41_moe.adapter.process import scratch_folder
from dsv41_moe.kernels.moe import mxfp4
from dsv41_moe.kernels.refusal import Refusal

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
_PROMPT, _NEW_TOKENS = "The days of the week are Monday, Tuesday,", 8
# The original stacks all experts in two tensors; vLLM loads MXFP4 projection by projection.
_STACKED = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def _rounded(original: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, tensor in original.items():
        block, _, module = name.removesuffix(".weight").rpartition(".")
        if module not in _STACKED:
            tensors[name] = tensor
            continue
        for expert, stacked in enumerate(tensor):
            projections = _STACKED[module]
            for projection, weight in zip(
                projections, stacked.chunk(len(projections)), strict=True
            ):
                key = f"{block}.experts.{expert}.{projection}.weight"
                tensors[key], tensors[f"{key}_scale"] = mxfp4.quantize(weight)
    return tensors


def fetch() -> Path:
    """The folder of the MXFP4 checkpoint, which is made once and kept in the user's cache."""
    cache = cache_folder()
    folder = cache / "granite-3.1-1b-a400m-mxfp4"
    if folder.exists():
        return folder
    try:
        source = Path(snapshot_download(REPOSITORY))
    except OSError as error:
        raise Refusal(
            f"{REPOSITORY} could not be fetched ({error})",
            "access to huggingface.co, once",
            "connect and try again, or run the demo without --trained",
        ) from error
    cache.mkdir(parents=True, exist_ok=True)
    with scratch_folder(cache) as staging:
        staged = staging / folder.name
        shutil.copytree(source, staged, ignore=shutil.ignore_patterns("*.safetensors", "*.md"))
        config = json.loads((source / "config.json").read_bytes())
        save_mxfp4(staged, config, _rounded(load_file(source / "model.safetensors")))
        staged.rename(folder)
    return folder


def dequantized(folder: Path) -> Any:
    """The same weights as a float32 model of transformers."""
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    tensors = load_file(folder / "model.safetensors")

    def weight(key: str) -> torch.Tensor:
        return mxfp4.dequantize(tensors.pop(key), tensors.pop(f"{key}_scale"))

    for layer in range(config.num_hidden_layers):
        block = f"model.layers.{layer}.block_sparse_moe"
        for module, projections in _STACKED.items():
            parts = [
                weight(f"{block}.experts.{expert}.{projection}.weight")
                for expert in range(config.num_local_experts)
                for projection in projections
            ]
            stacked = torch.cat(parts).unflatten(0, (config.num_local_experts, -1))
            tensors[f"{block}.{module}.weight"] = stacked
    return GraniteMoeForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32
    )


def trained() -> DemoModel:
    folder = fetch()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.encode(_PROMPT)
    answers, _ = greedy(dequantized(folder), torch.tensor([prompt]), _NEW_TOKENS)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return DemoModel(folder, prompt, answers[0].tolist(), decode)
