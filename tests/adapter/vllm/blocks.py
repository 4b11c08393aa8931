"""Checkpoints through vLLM's own arguments, loader and model, cut down to one expert block."""

import os
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from unittest import mock

import torch
import triton.language as tl
from torch.nn import Module, ModuleList
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model, utils
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from dsv41_moe.adapter.checkpoints import shell
from dsv41_moe.adapter.drift.patch import patched
from dsv41_moe.adapter.drift.startup import Startup
from dsv41_moe.adapter.engine import Rank
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.vllm import audit, formats, standalone, variants
from dsv41_moe.adapter.vllm.target import VLLM
from dsv41_moe.kernels.refusal import Refusal
from tests import oracle
from tests.adapter.vllm.checkpoints import CASES, MLP, UNSERVED

ROWS = 24
DROPS = {"up": f"{MLP}.2.up_proj.weight", "scale": f"{MLP}.5.up_proj.weight_scale"}
_OLD, _NEW = "vllm.model_executor.models", "vllm.models"


def _deepseek(source, config):
    vars(config.model_config.hf_config)["n_shared_experts"] = None  # a CPU has no kernels for FP8
    block = source.DeepseekV4MoE(config, "model.layers.0.ffn", num_hash_layers=0)
    return source.DeepseekV4Model, {"ffn": block}


def _kimi(source, config):
    prefix = "language_model.model.layers.0.block_sparse_moe"
    block = source.KimiMoE(config.model_config.hf_text_config, config, config.quant_config, prefix)
    return source.KimiLinearModel, {"block_sparse_moe": block}


def _mimo(source, config):
    return source.MiMoV2Model, {"mlp": source.MiMoV2MoE(config, "model.layers.0.mlp")}


def _minimax(source, config):
    sizes, prefix = config.model_config.hf_text_config, "model.layers.0.block_sparse_moe"
    block = source.MiniMaxM3MoE(sizes, 0, config.quant_config, prefix=prefix)
    return source.MiniMaxM3Model, {"block_sparse_moe": block}


def _qwen3(source, config):
    block = source.Qwen3MoeSparseMoeBlock(config, "model.layers.0.mlp")
    return source.Qwen3MoeModel, {"mlp": block}


def _gpt_oss(source, config):
    return source.GptOssModel, {"mlp": source.MLPBlock(config, 0, "model.layers.0.mlp")}


MODELS = {
    "DeepseekV4ForCausalLM": (f"{_NEW}.deepseek_v4.nvidia.model", _deepseek),
    "KimiK3ForConditionalGeneration": (f"{_NEW}.kimi_k3.nvidia.model", _kimi),
    "MiMoV2ForCausalLM": (f"{_OLD}.mimo_v2", _mimo),
    "MiniMaxM3SparseForCausalLM": (f"{_NEW}.minimax_m3.nvidia.model", _minimax),
    "Qwen3MoeForCausalLM": (f"{_OLD}.qwen3_moe", _qwen3),
    "GptOssForCausalLM": (f"{_OLD}.gpt_oss", _gpt_oss),
}


def _fill_the_rest(block):
    """What is not in the checkpoint. The shared experts run, and add nothing."""
    generator = torch.Generator(current_platform.device_type).manual_seed(0)
    for name, parameter in block.named_parameters():
        if "shared" in name:
            parameter.data.zero_()
        elif "routed_experts." not in name and not parameter.is_meta:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)


def _cut_down(architecture):
    path, build = MODELS[architecture]
    source = import_module(path)

    class CutDown(getattr(source, architecture)):
        def __init__(self, *, vllm_config, prefix=""):
            Module.__init__(self)
            inner, parts = build(source, vllm_config)
            (block,) = parts.values()
            _fill_the_rest(block)
            self.config = vllm_config.model_config.hf_text_config
            model = shell(
                inner,
                layers=ModuleList([shell(**parts)]),
                config=self.config,
                quant_config=vllm_config.quant_config,
                parallel_config=vllm_config.parallel_config,
                start_layer=0,
                end_layer=1,
                num_redundant_experts=0,
                use_sequence_parallel=False,
                use_mega_moe=False,
            )
            up = getattr(block, "routed_expert_up_proj", None)
            self.block = block, up and up.weight.double() * block.routed_expert_norm.weight
            if build is _kimi:
                idle = dict.fromkeys(("specialized_decode", "specialized_decode_config"))
                self.language_model = shell(source.KimiLinearForCausalLM, model=model, **idle)
            else:
                self.model = model

        def process_weights_after_loading(self):
            """The models' own see to attention."""

    return CutDown


@contextmanager
def _configured(case, folder, ranks, expert_parallel):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, case.variables))
        stack.enter_context(mock.patch.object(registry, "_run_in_subprocess", lambda run: run()))
        config = EngineArgs(
            str(folder),
            skip_tokenizer_init=True,
            language_model_only=True,
            enforce_eager=True,
            max_model_len=ROWS,
            max_num_batched_tokens=ROWS,
            max_num_seqs=1,
            tensor_parallel_size=ranks,
            enable_expert_parallel=expert_parallel,
            compilation_config={"custom_ops": ["none"]},
            **case.flags,
        ).create_engine_config()
        (name,) = case.config["architectures"]
        found = _cut_down(name), name
        stack.enter_context(mock.patch.object(utils, "get_model_architecture", return_value=found))
        stack.enter_context(mock.patch("gc.collect"))  # a second for each model
        if current_platform.is_cpu():
            stack.enter_context(mock.patch("torch.cuda.Event"))
            # vLLM's rounding calls it as a method, which Triton's interpreter lacks.
            stack.enter_context(mock.patch.object(tl.tensor, "floor", lambda x: tl.floor(x)))
        stack.enter_context(set_current_vllm_config(config))
        yield config


def _error(model, config, tensors, activation):
    """Of the block's output. The oracle is given the routes that vLLM chose."""
    (ours,), (block, up) = audit.walk(model, strict=1), model.block
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, model.config.hidden_size, generator=generator).bfloat16()
    with mock.patch.object(ours, "run", wraps=ours.run) as run, set_forward_context(None, config):
        got = block(x.to(current_platform.device_type)).cpu()
    tokens, ids, weights = (part.cpu() for part in run.call_args.args[:3])
    wanted = oracle.layer(tensors, activation, x if up is None else tokens, ids, weights)
    if up is not None:
        wanted = wanted / wanted.square().mean(1, keepdim=True).sqrt() @ up.cpu().T
    return oracle.error(got, wanted)


def _serve(case, folder, ranks, kind):
    """`kind` is a parallelism, a tensor to leave out, or a way to reload other weights."""
    shards, reloads = 1 if kind == "ep" else ranks, kind in ("direct", "layerwise")
    tensors = case.write(folder, shards, drop=DROPS.get(kind))
    if reloads:
        case = case._replace(variables={"VLLM_RELOAD_MODE": kind})
    with _configured(case, folder, ranks, kind == "ep") as config:
        model = get_model(vllm_config=config)
        if reloads:
            tensors = case.write(folder / "later", shards, seed=1)
            reload_weights(config, model, None, str(folder / "later"), True)
        (ours,) = audit.walk(model, strict=1)
        return {
            "error": _error(model, config, tensors, case.activation),
            "precision": ours.report().precision,
            "backend": ours.report().backend,
            "sizes": [ours.spec.experts, ours.spec.hidden, ours.spec.intermediate, ours.spec.top_k],
        }


def run_checkpoints(folder, index, ranks, attempts):
    """By case and kind of attempt, what a rank made of it. The plugin must start turned off."""
    results, on_cpu = {}, current_platform.is_cpu()

    def attempt(name, kind):
        place = folder / f"{index}-{name}-{kind}"
        try:
            outcome = _serve((CASES | UNSERVED)[name], place, ranks, kind)
        except Refusal as refusal:
            outcome = {"refusal": refusal.found}
        except Exception:
            if ranks > 1:
                raise
            outcome = {"refusal": traceback.format_exc()}  # the other cases have their own say
        results[name, kind] = outcome | {"folder": str(place)}

    with standalone.rank(Rank(folder, index, ranks), ROWS):
        with patched(VLLM, Settings(backend="reference" if on_cpu else "auto")):
            for name, kind in attempts:
                if kind != "drift":
                    attempt(name, kind)
        os.environ.update(DSV41_MOE="1", DSV41_MOE_PIN="no/such/pin.json")
        Startup(VLLM, formats.holds_mxfp4)
        with variants.no_backend_search() if on_cpu else nullcontext():
            for name, kind in attempts:
                if kind == "drift":
                    attempt(name, kind)
    return results
