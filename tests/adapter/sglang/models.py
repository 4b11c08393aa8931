"""Whole models, which SGLang's own configuration and loader build from checkpoints on disk."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import distributed
from sglang.srt import runtime_context as context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend, initialize_moe_config
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import get_model_loader
from sglang.srt.models import kimi_k3
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig, PretrainedConfig

from dsv41_moe.adapter.sglang import audit, cpu, formats
from dsv41_moe.kernels.refusal import Refusal
from tests import oracle
from tests.adapter.sglang.checkpoints import MODELS, QWEN, REFUSED
from tests.adapter.sglang.ranks import DEVICE, ROWS


def _nothing(*_, **__):
    pass


_V4 = "sglang.srt.models.deepseek_v4"
_ATTENTION = (
    f"{_V4}.get_rope_wrapper",
    f"{_V4}.DeepseekV4ForCausalLM._prewarm_mhc_kernels",
    f"{_V4}.DeepseekV4ForCausalLM.post_load_weights",
    "sglang.srt.layers.quantization.fp8.Fp8LinearMethod.process_weights_after_loading",
)
"""Steps that need libraries of kernels, for weights that these checkpoints leave out."""
_ON_A_CPU = {
    "torch.cuda.Stream": _nothing,
    "sglang.srt.models.deepseek_v2._is_cuda": True,  # or its block would apply the scale again
}


class MiMoConfig(PretrainedConfig):
    """MiMo's checkpoint brings a class of its own, which keeps the keys as they are."""

    model_type = "mimo_v2"


AutoConfig.register(MiMoConfig.model_type, MiMoConfig)


@contextmanager
def scheduler(folder, number=0, **flags):
    """This process as a scheduler of the model in `folder`, with SGLang's own resolved flags.

    Its ranks meet in the folder above.
    """
    common = {"skip_tokenizer_init": True, "chunked_prefill_size": 128, "disable_cuda_graph": True}
    if DEVICE == "cpu":
        cpu.install()
    arguments = ServerArgs(model_path=str(folder), device=DEVICE, **common | flags)
    context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(number, gpu_id=0))
    initialize_moe_config()
    address = (folder.parent / "ranks").as_uri()
    distributed.init_distributed_environment(arguments.tp_size, number, address, 0, "gloo")
    distributed.initialize_model_parallel()
    initialize_dp_attention(arguments)
    with ExitStack() as stack:
        stack.callback(distributed.destroy_distributed_environment)
        stack.callback(distributed.destroy_model_parallel)
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # for SGLang's routers
        stand_ins = dict.fromkeys(_ATTENTION, _nothing) | (_ON_A_CPU if DEVICE == "cpu" else {})
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        yield


def load(folder, **options):
    """The model and its configuration. Outside the experts, a block has seeded weights."""
    config = ModelConfig(str(folder), **options)
    loader = get_model_loader(LoadConfig(), config)
    model = loader.load_model(model_config=config, device_config=DeviceConfig(DEVICE))
    torch.manual_seed(0)
    for block in blocks_of(model):
        for name, parameter in block.named_parameters():
            if name.startswith(("gate", "routed_expert_")):
                parameter.normal_(std=0.1)
        if hasattr(block, "shared_experts"):  # which another test adds
            block.shared_experts.forward = lambda rows, *_, **__: torch.zeros_like(rows)
    return model, config


def blocks_of(model):
    return [each for each in model.modules() if isinstance(getattr(each, "experts", 0), FusedMoE)]


def inputs(kind, layer, rows=ROWS, seed=0):
    experts, hidden, _ = kind.sizes
    return oracle.inputs(rows, hidden, experts, layer.top_k, seed=seed, device=DEVICE)


def call(layer, x, ids, weights):
    return layer(x, StandardTopKOutput(weights, ids, None))


def error(got, kind, tensors, *arguments):
    tensors = {name: tensor.to(DEVICE) for name, tensor in tensors.items()}
    return oracle.error(got, oracle.layer(tensors, kind.activation, *arguments))


def _block_error(kind, block):
    """Of the model's own block, whose router's weights must come to the routed scale just once."""
    seen = []
    with block.experts.register_forward_pre_hook(lambda _, given: seen.extend(given)):
        got = block(torch.randn(ROWS, 128).bfloat16())
    x, routes = seen
    shares = kind.routed_scale * routes.topk_weights / routes.topk_weights.sum(1, keepdim=True)
    wanted = oracle.layer(kind.tensors(), kind.activation, x, routes.topk_ids, shares)
    if hasattr(block, "routed_expert_up_proj"):
        wanted = wanted @ block.routed_expert_up_proj.weight.double().T
    return oracle.error(got, wanted)


def _served(kind, model):
    (block,), (report,) = blocks_of(model), audit.report(model).converted
    arguments = inputs(kind, block.experts)
    errors = [error(call(block.experts, *arguments), kind, kind.tensors(), *arguments)]
    if DEVICE == "cpu":  # a GPU's routers are kernels of SGLang's
        errors.append(_block_error(kind, block))
    return errors, report.precision, formats.builds_mxfp4(block.experts.quant_config)


def _refusal(kind, folder, **options):
    with pytest.raises(Refusal) as caught:
        load(kind.write(folder, kind.tensors()), **options)
    return caught.value.found


def _kimi_on_blackwell(folder):
    """Whether its block leaves the sum to the experts, once built and once the model is ready."""
    with mock.patch.object(
        kimi_k3, "get_moe_runner_backend", return_value=MoeRunnerBackend.FLASHINFER_MXFP4
    ):
        model, _ = load(folder)
    (block,) = blocks_of(model)
    built = block._defer_moe_finalize
    ModelRunner.maybe_precompile_model_kernels_after_loading(
        SimpleNamespace(model=model, device=DEVICE)
    )
    return built, block._defer_moe_finalize


def run_models(folder):
    """All the models are loaded, side by side in this process, before any of them runs."""
    misnamed = MODELS["Kimi K3"]._replace(names=("codes", "weight_scale"))
    unquantized = QWEN._replace(config=QWEN.config | {"quantization_config": None})
    with scheduler(QWEN.write(folder / "first", QWEN.tensors())):
        found = {name: _refusal(kind, folder / name) for name, kind in REFUSED.items()}
        models = {
            name: load(kind.write(folder / name, kind.tensors()))[0]
            for name, kind in MODELS.items()
        }
        found |= {name: _served(MODELS[name], model) for name, model in models.items()}
        return found | {
            "online": _refusal(unquantized, folder / "online", quantization="mxfp4"),
            "misnamed": _refusal(misnamed, folder / "misnamed"),
            "blackwell": _kimi_on_blackwell(folder / "Kimi K3"),
        }
