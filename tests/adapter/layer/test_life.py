"""A layer's life with no engine around it."""

from dataclasses import replace

import pytest
import torch

from dsv41_moe.adapter.layer import Layer, LayerSpec, Runtime, audit
from dsv41_moe.adapter.planning import Decode, Gather, Limits
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.status import Decline
from dsv41_moe.kernels.moe import Activation, Refusal
from dsv41_moe.kernels.plans import scratch_bytes
from tests import oracle

SPEC = LayerSpec(
    name="layers.3.experts",
    experts=4,
    routed_experts=4,
    hidden=64,
    intermediate=32,
    top_k=2,
    activation=Activation(10.0),
    interleaved=False,
    trained_with_fp8=True,
    dtype=torch.bfloat16,
    device=torch.device("cpu"),
    limits=Limits(max_tokens=16),
    eager_flags="",
)


def runtime(**settings):
    return Runtime(Settings(backend="reference", **settings))


def weights(wide=False):
    tensors = oracle.checkpoint(SPEC.experts, SPEC.hidden, SPEC.intermediate)
    tensors["w13_scale"][0, 0, 1] -= 20 * wide
    return list(tensors.values())


def converted(runtime, tensors, on_every_rank=bool, **changes):
    layer = Layer(replace(SPEC, **changes), runtime)
    layer.convert(tensors, (None, None), None, on_every_rank)
    return layer


@pytest.mark.parametrize(
    ("asked", "trained_with_fp8", "wide", "others_fit", "expected"),
    [
        ("auto", True, False, True, "fp8"),
        ("auto", False, False, True, "bf16"),
        ("auto", True, True, True, "bf16"),
        ("auto", True, False, False, "bf16"),
        ("fp8", False, False, True, "fp8"),
        ("bf16", True, False, True, "bf16"),
    ],
)
def test_the_choice_of_precision(asked, trained_with_fp8, wide, others_fit, expected):
    layer = converted(
        runtime(precision=asked),
        weights(wide),
        lambda fits: fits and others_fit,
        trained_with_fp8=trained_with_fp8,
    )
    assert layer.report().precision == expected


def test_forced_fp8_that_would_round_a_weight_is_refused_and_changes_nothing():
    tensors = weights(wide=True)
    with pytest.raises(Refusal, match=r"layer layers\.3\.experts: DSV41_MOE_PRECISION is fp8"):
        converted(runtime(precision="fp8"), tensors)
    assert all(map(torch.equal, tensors, weights(wide=True)))


@pytest.mark.parametrize("replaced", [0, 1])
def test_a_call_is_refused_unless_the_engine_holds_both_converted_weights(replaced):
    layer, tensors = Layer(SPEC, runtime()), weights()
    call, held = oracle.inputs(3, SPEC.hidden, SPEC.experts, SPEC.top_k), tensors[::2]
    for unconverted in (None, tuple(held)):
        with pytest.raises(Refusal, match="unconverted"):
            layer.run(*call, None, unconverted)
    layer.convert(tensors, (None, None), None, bool)
    assert torch.equal(layer.run(*call, None, tuple(held)), layer.run(*call))
    held[replaced] = held[replaced].clone()
    with pytest.raises(Refusal, match="unconverted"):
        layer.run(*call, None, tuple(held))


def test_a_device_without_our_kernels_is_refused_unless_the_reference_is_asked_for():
    with pytest.raises(Refusal, match="the device is cpu"):
        Layer(SPEC, Runtime(Settings()))


def test_the_reference_backend_is_refused_under_cuda_graphs():
    with pytest.raises(Refusal, match=r"(?s)CUDA graphs are on.*pass --eager"):
        Layer(replace(SPEC, device=torch.device("cuda"), eager_flags="--eager"), runtime())


def test_a_shape_beyond_the_kernels_is_refused_before_loading():
    with pytest.raises(Refusal, match=r"layer layers\.3\.experts: the top-k is 33"):
        Layer(replace(SPEC, top_k=33), runtime())


@pytest.mark.parametrize(
    ("interleaved", "up_rows"), [(False, slice(32, 64)), (True, slice(1, 64, 2))]
)
def test_one_projection_of_one_expert_that_the_loader_skipped_is_noticed(interleaved, up_rows):
    layer = Layer(replace(SPEC, interleaved=interleaved), runtime())
    tensors, loaded = weights(), weights()
    layer.mark_unloaded(tensors[1], tensors[3])
    loaded[1][2, up_rows] = tensors[1][2, up_rows]
    with pytest.raises(Refusal, match="the up scales of 1 of its 4 experts, from expert 2"):
        layer.convert(loaded, (None, None), None, bool)


def test_layers_share_one_scratch_and_one_summary():
    shared = runtime(scratch_mb=7)
    layers = [converted(shared, weights(wide)) for wide in (False, False, True)]
    (workspace,) = {layer.converted().workspace for layer in layers}
    assert workspace.limit == 7 << 20
    report = audit("Model", [*layers, Decline("other", "a reason")])
    assert [plan.precision for plan in report.plans] == ["fp8", "bf16"]
    assert report.summary().startswith(
        "dsv41-moe: Model: 3 of 4 expert layers converted, precision fp8 in 2 and bf16 in 1, "
        "backend reference (slow: not the tuned kernels), scratch 1 MiB; "
    )


def test_eight_more_layers_add_no_scratch(device):
    shared = runtime() if device == "cpu" else Runtime(Settings())

    def add():
        return converted(shared, [t.to(device) for t in weights()], device=torch.device(device))

    layers = [add()]
    scratch = layers[0].converted().workspace.scratch
    layers += [add() for _ in range(8)]
    assert all(layer.converted().workspace.scratch is scratch for layer in layers)
    assert all(layer.converted().experts.workspace.scratch.nbytes == 0 for layer in layers)
    assert audit("Model", layers).scratch_bytes == scratch_bytes(SPEC.geometry("fp8"), 16)


def test_a_ladder_that_the_scratch_cannot_hold_is_refused_before_loading():
    with pytest.raises(Refusal, match=r"layers\.3\.experts: one launch can run \d+ rows"):
        Layer(SPEC, runtime(scratch_mb=1, ladder=(4096,)))


@pytest.mark.parametrize(
    ("settings", "limits", "rows"),
    [
        ({"graph_bs": (1, 2)}, Limits(16, (Decode(1, 8, (1, 2, 4, 8)),)), "4,8"),
        ({"scratch_mb": 1}, Limits(4096, graph_rows=(8, 3000)), "3000"),
    ],
)
def test_only_level_2_refuses_a_graph_with_no_plan_of_its_own(settings, limits, rows):
    Layer(replace(SPEC, limits=limits), runtime(**settings))
    with pytest.raises(Refusal, match=f"its graphs of {rows} rows have no plan"):
        Layer(replace(SPEC, limits=limits), runtime(strict=2, **settings))


def test_a_batch_far_past_the_engines_limit_runs_and_is_one_call_in_the_ledger(device):
    shared = runtime() if device == "cpu" else Runtime(Settings())
    tensors = oracle.checkpoint(SPEC.experts, SPEC.hidden, SPEC.intermediate, device=device)
    layers = [
        converted(shared, [t.clone() for t in tensors.values()], device=torch.device(device))
        for _ in range(2)
    ]
    x, ids, routing = call = oracle.inputs(200, SPEC.hidden, SPEC.experts, 2, device=device)
    got = layers[1].run(*call)
    assert oracle.error(got, oracle.layer(tensors, oracle.DEEPSEEK, *call)) < 0.06
    assert [shared.ledger.counts(tag) for tag in range(2)] == [[0, 0], [1, 200]]
    assert not shared.ledger.fault()
    ids[199, 1] = SPEC.experts
    for layer in reversed(layers):
        layer.run(x, ids, routing).cpu()
    assert shared.ledger.fault() == 1 * 256 + 1


@pytest.mark.gpu
def test_converting_a_model_takes_at_most_one_layer_more_and_keeps_nothing_twice():
    sizes = {"experts": 384, "routed_experts": 384, "hidden": 5120, "intermediate": 288, "top_k": 6}
    shared, device = Runtime(Settings()), torch.device("cuda")
    loaded = [list(oracle.checkpoint(384, 5120, 288, device=device).values()) for _ in range(3)]
    one_layer = sum(tensor.nbytes for tensor in loaded[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layers = [converted(shared, loaded.pop(), device=device, **sizes) for _ in range(3)]
    assert torch.cuda.max_memory_allocated() - before < one_layer
    assert torch.cuda.memory_allocated() - before < 0.03 * one_layer * len(layers)


@pytest.mark.parametrize(
    ("gather", "capacities"),
    [
        (Gather(3), [3, 18, 100, 200, 300]),
        (Gather(8, 4), [8, 16, 100, 200]),
        (Gather(2, to_power_of_two=True), [2, 16, 100, 200, 256]),
    ],
)
def test_graphs_and_the_ladder_are_planned_for_the_rows_that_a_gather_brings(gather, capacities):
    limits = Limits(100, (Decode(1, 6, (1, 6)),), gather=gather)
    assert converted(runtime(), weights(), limits=limits).converted().plan.capacities == capacities
