"""What the plugin refuses in a real SGLang, and what it leaves alone."""

import pytest

from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter import sources
from tests.adapter.apart import in_sglang

pytestmark = pytest.mark.sglang

UNCONVERTED = "reached our kernels unconverted"
REASONS = {
    "resolved": "the runner backend deep_gemm",
    "low_latency": "--deepep-mode auto",
    "fp8_dispatch": "--deepep-dispatcher-output-dtype fp8",
    "one_batch_overlap": "--enable-single-batch-overlap",
    "no_deep_gemm": "DeepEP and no DeepGEMM",
    **{name: f"--moe-a2a-backend {name}" for name in ("deepep_v2", "mooncake", "nixl", "pplx")},
    "megamoe": "--moe-a2a-backend megamoe",
    "megakernel": "-megakernel",
    "paged": "paged experts",
    "eplb": "placement gpt-oss's loader does not follow",
    "offload": "weight offloading",
    "sharded_state": "--load-format sharded_state",
    "layered": "--load-format layered",
    "weight_cache": "a weight cache",
    "widened": "widened to FP8",
    "lora": "LoRA on experts",
    "weight_on_input": "routing weights applied to the input",
    "no_combine": "not summed",
    "shared": "a shared expert among the routed ones",
    "gelu": "its activation is gelu",
    "situ": "SiTU with no beta",
    "alpha": "an alpha or beta of its own",
    "step": "a limit after the sigmoid",
    "half": "activations are torch.float16",
    "split_group": "4 ranks get 16 of its 64 intermediate columns",
    "online": "which rounds them as they load",
    "given_a_method": "through Fp8MoEMethod",
    "around_the_layer": "through Mxfp4MoEMethod",
    "unloaded": "the down scales of 4 of its 4 experts",
    "reloaded": "the update has not finished",
    "unconverted": UNCONVERTED,
    "unconverted_at_audit": UNCONVERTED,
    "replaced": UNCONVERTED,
    "pool_unconverted": UNCONVERTED,
    "pool_stock": UNCONVERTED,
    "pool_other_weights": UNCONVERTED,
}


@pytest.fixture(scope="module", params=sources.SGLANG_CASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def found(release):
    return in_sglang("attempts:everything", source=sources.release_folder(release, SGLANG))


@pytest.mark.parametrize(("case", "reason"), REASONS.items(), ids=REASONS)
def test_a_refusal_has_the_layers_name_the_reason_and_the_remedy(found, case, reason):
    assert found[case].found.startswith(f"layer {case}: ")
    assert reason in found[case].found
    assert "DSV41_MOE=0" in found[case].remedy


def test_the_megakernel_is_refused_under_the_flag_of_its_release(found, release):
    flag = "--enable-megakernel" if release == "1.0.2" else "--enable-nvidia-megakernel"
    assert flag in found["megakernel"].found


def test_sglang_has_each_flag_that_a_refusal_names(found, release):
    of_other_releases = {
        "0.5.23": {"--enable-megakernel"},
        "1.0.1": {"--enable-megakernel", "--enable-pdmux"},
        "1.0.2": {"--enable-pdmux"},
    }
    assert found["unknown flags"] == of_other_releases[release]


def test_other_formats_keep_their_methods_and_their_entries_in_the_pool(found):
    assert found["others"] == {
        "bf16": "UnquantizedFusedMoEMethod",
        "fp8": "Fp8MoEMethod",
        "ignored": "UnquantizedFusedMoEMethod",
        "pool": "sglang.srt.layers.moe.moe_runner.triton",
    }


def test_the_pools_entry_runs_a_converted_layer_on_our_kernels(found):
    assert found["pool_agrees"]


def test_prefill_and_decode_multiplexing_is_refused_where_sglang_has_it(found, release):
    refused = "layer pdmux: it is set up with --enable-pdmux"
    assert found["pdmux"] == (refused if release.startswith("0.") else None)


def test_only_deepseek_gets_fp8_unasked_and_dummy_weights_load(found):
    assert (found["mimo"], found["dummy"]) == ("bf16", True)


@pytest.fixture(scope="module")
def switched():
    return in_sglang("attempts:switching", DSV41_MOE="0", DSV41_MOE_MISSPELT="1")


def test_level_0_leaves_a_layer_its_method_and_its_entry_and_level_2_leaves_none(switched):
    method, declined, pool, refused = switched[1]
    assert (method, declined) == ("Fp8MoEMethod", [("other", "activations are torch.float16")])
    assert pool == [1, 1, True]  # declined, under a method that we never saw chosen, and ours
    assert refused == "layer bf16: its experts are not MXFP4"


def test_off_leaves_the_engine_untouched_and_the_patch_can_be_undone(switched):
    off, on, again, undone = switched[0]
    assert off == undone == ("Fp8MoEMethod", "fused_experts_none_to_flashinfer_mxfp4")
    assert on == again == ("Dsv41Method", "run_experts")
