"""A plugin that tapes the expert layers of an SGLang server, and adds them to /server_info."""

from functools import partial, partialmethod

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_loader import loader

from dsv41_moe.adapter.layer import Layer
from dsv41_moe.adapter.sglang import audit, loaders, scheduler
from tests.adapter import tapes


def _load_seeded(model, stock=loader.initialize_dummy_weights):
    stock(model)
    for name, module in model.named_modules():
        if name.endswith("post_attention_layernorm"):
            module.weight.data.fill_(1)  # or the experts' inputs would be near zero
        if isinstance(module, FusedMoE):
            tapes.seed(module.quant_method.claimed, partial(loaders.load, module))


def _run_recorded(self, tokens, topk_ids, topk_weights, *rest, stock=Layer.run):
    output = stock(self, tokens, topk_ids, topk_weights, *rest)
    tapes.TAPES[self].record(tokens, topk_ids, topk_weights, output)
    return output


def _state_with_tapes(self, request, stock):
    answer, probe = stock(self, request), tapes.Probe()
    used = any(int(tape.calls) for tape in tapes.TAPES.values())
    answer.internal_state |= {"tapes": probe.read_tapes() if used else [], **probe.late_work()}
    probe.clear_tapes()
    return answer


def register():
    scheduler.install_stand_ins()
    tapes.listen_after(audit)
    loader.initialize_dummy_weights = _load_seeded
    Layer.run = _run_recorded
    Scheduler.get_internal_state = partialmethod(
        _state_with_tapes, stock=Scheduler.get_internal_state
    )
