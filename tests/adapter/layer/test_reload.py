"""New weights in a converted layer, with no engine around it."""

from dataclasses import replace

import pytest
import torch

from dsv41_moe.adapter.layer import Layer
from dsv41_moe.kernels.faults import NO_WEIGHTS, fault_word
from dsv41_moe.kernels.moe import Refusal
from tests import oracle
from tests.adapter.layer.test_life import SPEC, runtime

KEYS = "w13_codes", "w13_residuals", "w2_codes", "w2_residuals", "w13_bias", "w2_bias"
NAMES = "w13", "w13_scale", "w2", "w2_scale", "w13_bias", "w2_bias"


def checkpoint(spec, seed):
    tensors = oracle.checkpoint(spec.experts, spec.hidden, spec.intermediate, bias=True, seed=seed)
    return {name: tensors[name] for name in NAMES}


def convert(layer, tensors, vote=None):
    return layer.convert(tensors[:4], tensors[4:], None, vote)


def started(shared, spec=SPEC):
    layer = Layer(spec, shared)
    convert(layer, [*checkpoint(spec, 0).values()], bool)
    return layer


def reload(layer, tensors, skip=None):
    room = layer.room()
    layer.reopen(room)
    for key, tensor in zip(KEYS, tensors.values(), strict=True):
        first = int(key == skip)
        room[key][first:] = tensor[first:]
    return convert(layer, [room[key] for key in KEYS])


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
@pytest.mark.parametrize("hidden", [64, 96], ids=["whole panels", "half a panel"])
def test_a_b_a_gives_the_bits_of_a_at_the_same_addresses(precision, hidden):
    spec, shared = replace(SPEC, hidden=hidden), runtime(precision=precision)
    layer, call = started(shared, spec), oracle.inputs(9, hidden, spec.experts, spec.top_k)
    addresses = {key: tensor.data_ptr() for key, tensor in layer.packed().items()}
    outputs = [layer.run(*call)]
    for seed in (1, 0):
        packed = reload(layer, checkpoint(spec, seed))
        assert {key: tensor.data_ptr() for key, tensor in packed.items()} == addresses
        outputs.append(layer.run(*call))
        wanted = oracle.layer(checkpoint(spec, seed), oracle.DEEPSEEK, *call)
        assert oracle.error(outputs[-1], wanted) < oracle.ERROR_BOUND[precision]
    assert torch.equal(outputs[0], outputs[2])
    assert not shared.ledger.fault()


def test_room_lasts_just_as_long_as_the_engine_holds_it():
    layer = started(runtime())
    view = layer.room()["w13_residuals"][1]
    view.fill_(7)
    assert layer.room()["w13_residuals"][1].data_ptr() == view.data_ptr()
    del view
    assert [lent() for lent in layer._room._lent.values()] == [None, None]


def widened(tensors):
    tensors["w13_scale"][0, 0, 1] -= 20
    return tensors


@pytest.mark.parametrize(
    ("edit", "skip", "reason"),
    [
        (widened, None, "has run in fp8 since start-up"),
        (dict, "w13_codes", "the gate weights of 1 of its 4 experts"),
        (dict, "w2_residuals", "the down scales of 1 of its 4 experts"),
        (dict, "w2_bias", "the down biases of 1 of its 4 experts"),
    ],
)
def test_a_refused_reload_leaves_the_layer_closed_until_a_good_one(edit, skip, reason):
    shared = runtime()
    layer, call = started(shared), oracle.inputs(9, SPEC.hidden, SPEC.experts, SPEC.top_k)
    before = layer.run(*call)
    with pytest.raises(Refusal, match=reason):
        reload(layer, edit(checkpoint(SPEC, 1)), skip)
    with pytest.raises(Refusal, match=reason):
        layer.converted()
    reload(layer, checkpoint(SPEC, 0))
    assert torch.equal(layer.run(*call), before)
    assert not shared.ledger.fault()


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_call_of_a_closed_layer_is_a_fault(in_a_graph):
    shared, call = runtime(), oracle.inputs(9, SPEC.hidden, SPEC.experts, SPEC.top_k)
    _, layer = started(shared), started(shared)
    as_a_graph_would = layer.converted().experts
    layer.reopen(layer.room())
    assert not shared.ledger.fault()
    if in_a_graph:
        as_a_graph_would(*call)
    else:
        with pytest.raises(Refusal, match="the update has not finished"):
            layer.run(*call)
    assert shared.ledger.fault() == fault_word(1, NO_WEIGHTS)
