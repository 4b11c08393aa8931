"""Ways to break a rank, which its probe runs."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch

from dsv41_moe.adapter.status import ranks
from dsv41_moe.kernels.moe import Experts, Workspace, reference

_DONE = ExitStack()


def commit(probe, rank, act, *args):
    if rank in (None, ranks.own_rank()):
        _DONE.enter_context(act(probe, *args))


def undo(_):
    _DONE.close()


def _last(probe):
    return [*probe.taps.layers.values()][-1].converted()


def _instead(probe, run):
    """Another function in place of the last layer's kernels."""
    experts, stock = _last(probe).experts, Experts._run

    def either(self, batch, *rest):
        return (
            run(self, batch, partial(stock, self, batch, *rest))
            if self is experts
            else stock(self, batch, *rest)
        )

    return mock.patch.object(Experts, "_run", either)


def skipped_layer(probe):
    return _instead(probe, lambda _, batch, run: batch.out.zero_())


def stock_kernels(probe):
    """The same values, from code that is not ours and so counts nothing."""

    def other(experts, batch, _):
        reference.run(experts.layer, batch._replace(counters=batch.counters.clone()))

    return _instead(probe, other)


def changing_output(probe):
    noise = torch.Generator().manual_seed(0)
    return _instead(probe, lambda _, b, run: (run(), b.out.add_(torch.rand(1, generator=noise))))


def doubled_in_batches(probe):
    """Between our kernels and the engine."""
    return _instead(probe, lambda _, batch, run: (run(), batch.out[1:].mul_(2)))


def nan_output(probe):
    return _instead(probe, lambda _, batch, run: (run(), batch.out.fill_(torch.nan)))


def deaf(probe):
    """Its kernels set a word that no one reads."""
    workspace = _last(probe).workspace
    return mock.patch.object(workspace, "fault", Workspace("cpu").fault)


def _after(probe, ending, change):
    """Change the output of the last module whose name has this ending."""
    *_, module = (each for name, each in probe.model.named_modules() if name.endswith(ending))

    def hook(_, __, output):
        change(output[0] if isinstance(output, tuple) else output)

    return module.register_forward_hook(hook)


def perturbed(probe, ending):
    return _after(probe, ending, lambda output: output[:, 0].add_(0.5))


def perturbed_in_batches(probe, ending):
    return _after(probe, ending, lambda output: output[1:, :4].add_(4))


def wrong_join(probe):
    stock = torch.distributed.all_reduce

    def all_reduce(tensor, *args, **kwargs):
        return stock(tensor.mul_(1.01), *args, **kwargs)

    return mock.patch.object(torch.distributed, "all_reduce", all_reduce)


def other_answers(probe):
    stock = probe.sample
    return mock.patch.object(
        probe, "sample", lambda logits, *rest: (stock(logits, *rest), logits[:, 7].fill_(1))
    )


def frozen_cache(probe):
    return mock.patch.object(probe, "_memory", [(before, before) for _, before in probe._memory])


def listen(probe):
    """Keep each step's own best token, which forcing hides."""
    stock, probe.heard = probe.sample, []
    return mock.patch.object(
        probe,
        "sample",
        lambda logits, *rest: (probe.heard.append(int(logits.argmax())), stock(logits, *rest)),
    )


def heard(probe):
    return probe.heard


def planted(probe, stage):
    """A fault in one of the reference's stages, for the last layer's calls of several rows."""
    packed, stock_run = _last(probe).experts.layer, reference.run

    def run(layer, batch):
        with plant(stage, "cpu") if layer is packed else ExitStack():
            return stock_run(layer, batch)

    return mock.patch.object(reference, "run", run)


def plant(stage, device):
    """Spoil what a stage leaves, in any call of several rows."""
    return (_plant_in_reference if device == "cpu" else _plant_in_kernels)(stage)


def _plant_in_reference(stage):
    name, dimensions = {
        "route": ("local_experts", 2),
        "quantise": ("_operand", 2),
        "first GEMM": ("_first_gemm", 3),
        "requantise": ("_operand", 3),
        "second GEMM": ("_second_gemm", 3),
        "sum": ("_sum", 2),
    }[stage]
    stock = getattr(reference, name)

    def spoilt(*args):
        values = stock(*args)
        if len(values) == 1 or values.dim() != dimensions:
            return values
        if stage == "route":
            return values.flip(1)
        return values.mul_(2) if stage == "sum" else values * 2

    return mock.patch.object(reference, name, spoilt)


def _plant_in_kernels(stage):
    from dsv41_moe.kernels.moe.pipeline import launch

    def run(launcher, batch, buffers, plan):
        after, spoil = {
            "route": (0, lambda: buffers.sorted_routes[: batch.topk_ids.numel()].bitwise_xor_(1)),
            "quantise": (0, lambda: buffers.token_scales.mul_(2)),
            "first GEMM": (1, lambda: buffers.activated.mul_(2)),
            "requantise": (2, lambda: buffers.activated_scales.mul_(2)),
            "second GEMM": (3, lambda: buffers.partials.mul_(2)),
            "sum": (4, lambda: batch.out.mul_(2)),
        }[stage]
        for index, bound in enumerate(launcher.bind(batch, buffers, plan)):
            launch.run([bound], batch)
            if index == after and batch.rows > 1:
                spoil()

    return mock.patch.object(launch.Launcher, "__call__", run)
