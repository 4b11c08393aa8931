"""Our view of SGLang's settings, once it has resolved real flags as it would on an H100."""

import json
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from unittest import mock

from sglang.srt import runtime_context as context
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_executor.runner.base_cuda_graph_runner import get_batch_sizes_to_capture
from sglang.srt.platforms.interface import SRTPlatform
from sglang.srt.server_args import ServerArgs

from dsv41_moe.adapter.sglang import cpu, modes, standalone, stock
from dsv41_moe.adapter.sglang.limits import current_limits


@contextmanager
def _resolved(folder, config, flags):
    if "speculative_algorithm" in flags:
        flags = flags | {"speculative_draft_model_path": str(folder)}
    (folder / "config.json").write_text(json.dumps(config))
    with (
        context.override_platform(is_sm90=True, is_cuda=True),
        mock.patch(
            "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", return_value=81559
        ),
        mock.patch(
            "sglang.srt.model_executor.cuda_graph_config.default_prefill_backend",
            return_value="breakable",
        ),
        mock.patch.object(SRTPlatform, "supports_speculative_algorithm", create=True),
    ):
        arguments = ServerArgs(
            model_path=str(folder), device="cuda", skip_tokenizer_init=True, **flags
        )
        context.publish(arguments, role="scheduler")
        initialize_moe_config()
        yield arguments


def _captured(arguments):
    """The engine's own decode batches and prefill sizes."""
    graphs = context.get_exec().graph.cuda_graph_config
    requests = context.get_schedule().max_running_requests or 4096
    pool = SimpleNamespace(size=requests // context.get_parallel().attn_dp_size)
    runner = SimpleNamespace(req_to_token_pool=pool, server_args=arguments)
    decode = [] if graphs.decode.backend == "disabled" else get_batch_sizes_to_capture(runner)[0]
    return decode, [] if graphs.prefill.backend == "disabled" else graphs.prefill.bs


def _objection(is_draft):
    config = SimpleNamespace(
        apply_router_weight_on_input=False, no_combine=False, num_fused_shared_experts=0
    )
    layer = SimpleNamespace(is_draft=is_draft, quant_config=None, moe_runner_config=config)
    return next((obstacle.found for obstacle in modes.unserved_modes(layer)), None)


def default_backends():
    """What the benchmark takes to be the engine's choice, for gpt-oss and for DeepSeek."""
    with (
        standalone.configured(device="cuda", moe_a2a_backend="none"),
        context.override_platform(is_sm90=True),
    ):
        return [stock.default_backend(family) for family in ("gpt-oss", "deepseek")]


def resolve(folder, cases):
    cpu.install()
    results = {"defaults": default_backends()}
    for name, (config, flags) in cases.items():
        with _resolved(Path(mkdtemp(dir=folder)), config, flags) as arguments:
            results[name] = {
                "target": current_limits(False),
                "draft": current_limits(True),
                "captured": _captured(arguments),
                "backend": context.get_exec().moe.moe_runner_backend,
                "objections": (_objection(False), _objection(True)),
            }
    return results
