"""What the plugin refuses in a real vLLM, and what it leaves alone."""

import re

import pytest

from dsv41_moe.adapter.drift.build import kernels_fingerprint
from tests.adapter.apart import in_vllm

pytestmark = pytest.mark.vllm

REASONS = {
    "backend": "--moe-backend marlin",
    "monokernel": "latency-specialised decode",
    "passthrough": "--all2all-backend passthrough",
    "offload": "weight offloading",
    "sharded_state": "--load-format sharded_state",
    "elastic": "elastic scaling",
    "lora": "LoRA on experts",
    "weight_on_input": "routing weights applied to the input",
    "fused_shared": "a shared expert is fused",
    "gelu": "its activation is gelu",
    "alpha": "an alpha or beta of its own",
    "half": "activations are torch.float16",
    "split_group": "get 48 of its 48 intermediate columns",
    "unloaded": "the down scales of 4 of its 4 experts",
    "nan": "w2_scale of expert 2 holds the byte 255",
    "unconverted": "reached our kernels unconverted",
    "unconverted_at_audit": "reached our kernels unconverted",
    "replaced": "reached our kernels unconverted",
    "converted_twice": "loaded a second time",
    "around_the_hook": "through Mxfp4MoEMethod",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return in_vllm("attempts:everything", tmp_path_factory.mktemp("rank"))


@pytest.mark.parametrize(("case", "reason"), REASONS.items(), ids=REASONS)
def test_a_refusal_has_the_layers_name_the_reason_and_the_remedy(found, case, reason):
    refusal = found[case]
    assert refusal is not None
    assert re.match(rf"layer {case}(\.experts)?: ", refusal.found)
    assert reason in refusal.found
    assert "DSV41_MOE=0" in refusal.remedy


def test_vllm_has_each_flag_that_a_refusal_names(found):
    assert found["unknown flags"] == set()


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank")
    return in_vllm("attempts:switching", folder, DSV41_MOE="0", DSV41_MOE_MISSPELT="1")


def test_each_level_declines_or_refuses_what_it_should(states):
    half, other = "activations are torch.float16", "its experts are not MXFP4"
    assert states["levels"] == {
        "half0": ("Mxfp4MoEMethod", [("half0", half)]),
        "half1": f"layer half1.other: {half}",
        "half2": f"layer half2.other: {half}",
        "bf160": ("UnquantizedFusedMoEMethod", [("bf160", other)]),
        "bf161": ("UnquantizedFusedMoEMethod", [("bf161", other)]),
        "bf162": f"layer bf162: {other}",
    }


def test_off_leaves_the_engine_untouched_and_the_patch_takes_only_mxfp4(states):
    off, on = states["loaded"], states["applied"]
    assert (off["hooked"], off["mxfp4"]) == (False, "Mxfp4MoEMethod")
    assert (on["hooked"], on["mxfp4"]) == (True, "Dsv41Mxfp4Method")
    assert on["bf16"] == off["bf16"] == "UnquantizedFusedMoEMethod"
    assert on["key"] - off["key"] == {"dsv41_moe"}
    assert (states["again"], states["undone"]) == (on, off)


def test_the_compile_key_has_the_kernels_and_every_constant_of_a_model(found):
    keys = dict(found["keys"])
    assert keys.pop("again") == keys["first"]
    assert len({digest for _, digest in keys.values()}) == len(keys)
    assert keys["first"][0]["kernels"] == kernels_fingerprint()


def test_an_engine_that_lacks_a_hooked_symbol_is_refused_and_left_unpatched(states):
    refusal, hooked = states["lacking a symbol"]
    assert "has no attribute 'finalize_model_weights'" in refusal.found
    assert not hooked
