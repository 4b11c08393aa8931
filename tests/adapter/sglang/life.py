"""New weights through SGLang's own updater, and memory that its saver releases and resumes."""

from unittest import mock

import pytest
import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.utils import torch_memory_saver_adapter as saver

from dsv41_moe.adapter.engine import LayerShape
from dsv41_moe.kernels.refusal import Refusal
from tests import oracle
from tests.adapter.sglang import models, ranks
from tests.adapter.sglang.checkpoints import QWEN, SMALL_V4
from tests.adapter.sglang.ranks import DEVICE


def updater(model, config):
    return WeightUpdater(
        tp_rank=0,
        device=DEVICE,
        gpu_id=0,
        model_config=config,
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=mock.Mock(),
        recapture_cuda_graph=None,
        get_model_runner=lambda: mock.Mock(load_config=LoadConfig()),
    )


class Served:
    """A model that started on A, with its updater. On a GPU, its first layer is in a graph."""

    def __init__(self, kind, folder):
        depth = kind.config["num_hidden_layers"]
        self.kind, self.folder = kind, folder
        self.tensors = {"A": kind.tensors(0), "B": kind.tensors(1)}
        for name, tensors in self.tensors.items():
            kind.write(folder / name, *[tensors] * depth)
        self.model, config = models.load(folder / "A")
        self.layer = models.blocks_of(self.model)[0].experts
        self.inputs = models.inputs(kind, self.layer)
        self.updater = updater(self.model, config)
        self.graph = None
        if DEVICE == "cuda":
            self.call()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = self.call()

    def call(self):
        return models.call(self.layer, *self.inputs)

    def answer(self):
        if self.graph is None:
            return self.call()
        self.graph.replay()
        return self.output.clone()

    def refusal(self):
        with pytest.raises(Refusal) as caught:
            self.layer.quant_method.claimed.converted()  # a call would leave a fault, too
        return caught.value.found

    def addresses(self):
        return [part.data_ptr() for part in self.layer.parameters()]

    def named(self, name):
        return list(self.kind.named(self.tensors[name]))

    def from_disk(self, name):
        return self.updater.update_weights_from_disk(str(self.folder / name), "auto")

    def session(self, send, named):
        """In two buckets. What the client is told at its end, or what stops the server."""
        self.updater.begin_weight_update()
        for bucket in (named[::2], named[1::2]):
            assert send(bucket)[0]
        try:
            return self.updater.end_weight_update(run_post_load=False)
        except Refusal as error:
            return f"stops: {error}"

    def from_tensors(self, name):
        return self.session(self.updater.update_weights_from_tensor, self.named(name))

    def from_distributed(self, name):
        return self.session(self.updater.load_weights_from_distributed, self.named(name))


def _round_trips(served):
    """For each way: B's error, whether A's bits came back, and whether nothing moved."""
    first, addresses, found = served.answer(), served.addresses(), {}
    for update in (served.from_disk, served.from_tensors, served.from_distributed):
        update("B")
        error = models.error(served.answer(), served.kind, served.tensors["B"], *served.inputs)
        update("A")
        same = torch.equal(served.answer(), first), served.addresses() == addresses
        found[update.__name__] = error, *same
    return found


def _bad_updates(served):
    """For each, what the client is told, and then what a call meets or whether it has A's bits."""
    first, found = served.answer(), {}
    send, named = served.updater.update_weights_from_tensor, served.named("B")
    found["no experts"] = served.session(send, []), torch.equal(served.answer(), first)
    codes = "model.layers.0.mlp.experts.w13_weight", torch.ones_like(served.layer.w13_weight)
    found["direct"] = send([codes], "direct")[1], torch.equal(served.answer(), first)

    served.updater.begin_weight_update()
    send(named[-1:])  # which the next update lacks
    found["unfinished"] = None, served.refusal()
    found["incomplete"] = served.session(send, named[:-1]), served.refusal()
    found["mended"] = served.from_tensors("A"), torch.equal(served.answer(), first)

    def into_memory(_):
        served.layer.w2_weight[0] = 1
        return (True,)

    found["around the loader"] = served.session(into_memory, []), served.refusal()
    served.from_tensors("A")

    wide = served.kind.tensors(1)
    wide["w13_scale"][-1, -1, 1] -= 20
    served.kind.write(served.folder / "wide", served.tensors["B"], wide)
    try:
        found["too wide"] = served.from_disk("wide")[1], torch.equal(served.answer(), first)
    except Refusal as error:
        found["too wide"] = f"stops: {error}", None
    return found


def run_updates(folder):
    with models.scheduler(QWEN.write(folder / "first", QWEN.tensors())):
        deepseek = Served(SMALL_V4, folder / "deepseek")
        return {
            "deepseek": _round_trips(deepseek),
            "qwen": _round_trips(Served(QWEN, folder / "qwen")),
            "bad": _bad_updates(deepseek),
        }


@torch.inference_mode()
def _release_and_resume(layer, *, backed_up):
    """The saver's library needs a GPU. It leaves whatever loading allocated with other bytes."""
    prepared = layer.quant_method.claimed.converted()
    for tensor in (prepared.workspace.scratch, prepared.expert_map, *layer.parameters()):
        if not backed_up:
            tensor.fill_(1)
    with mock.patch.object(saver, "_memory_saver", create=True):
        saver._TorchMemorySaverAdapterReal().resume("weights")


def run_sleep(_):
    """At an expert-parallel rank: whether the bits come back, and what a call meets meanwhile."""
    shape, found = LayerShape("deepseek", 8, 96, 96, 3), {}
    tensors = oracle.checkpoint(8, 96, 96, device=DEVICE)
    inputs = oracle.inputs(ranks.ROWS, 96, 8, 3, device=DEVICE)
    for backed_up in (True, False):
        with ranks.as_rank(1, 2, 2, enable_weights_cpu_backup=backed_up):
            layer = ranks.loaded("asleep", shape, tensors)
            first = models.call(layer, *inputs)
            _release_and_resume(layer, backed_up=backed_up)
            if not backed_up:
                with pytest.raises(Refusal) as caught:
                    layer.quant_method.claimed.converted()
                found["meanwhile"] = caught.value.found
                ranks.fill(layer, shape, tensors)
            found[backed_up] = torch.equal(models.call(layer, *inputs), first)
    return found
