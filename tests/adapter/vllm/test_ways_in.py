"""Every way into a real vLLM runs the checks first, and a failed check bars only MXFP4 experts."""

import pytest

from tests.adapter import configs, sources
from tests.adapter.apart import in_vllm
from tests.adapter.vllm.server import serve

pytestmark = pytest.mark.vllm

STOCK_BF16 = "UnquantizedFusedMoEMethod"
LAYER_FIRST = ("plain", "entry point", "patch", "register", "deepseek", "bf16", "gpt-oss", "patch")
ENTRY_FIRST = ("entry point", "register", "bf16", "patch", "gpt-oss", "deepseek-v4", "plain")


def test_a_process_that_skips_the_entry_point_is_patched_by_its_first_layer(tmp_path):
    outcomes, hooks = zip(*in_vllm("ways_in:take", tmp_path, *LAYER_FIRST), strict=True)
    ours, gpt_oss = "Dsv41Mxfp4Method", "Dsv41GptOssMethod"
    assert outcomes == (ours, None, None, None, ours, STOCK_BF16, gpt_oss, None)
    assert set(hooks) == {3}


@pytest.mark.parametrize(
    ("ways", "edit", "variables", "found"),
    [
        (LAYER_FIRST, sources.SWAPPED, {}, f"{sources.LOAD_W13} has changed"),
        (ENTRY_FIRST, sources.RENAMED, {}, "RoutedExperts._get_quant_method is missing"),
        (ENTRY_FIRST, None, {"DSV41_MOE_PIN": "no/such/Pin.json"}, "no/such/Pin.json cannot be"),
    ],
    ids=["drift", "renamed hook", "wrong pin"],
)
def test_a_failed_check_patches_nothing_and_refuses_mxfp4_alone(
    tmp_path, ways, edit, variables, found
):
    source = edit and sources.edited_vllm(tmp_path, edit)
    results = in_vllm("ways_in:take", tmp_path, *ways, source=source, **variables)
    for way, (outcome, hooks) in zip(ways, results, strict=True):
        assert hooks == 0
        if way in ("entry point", "register", "bf16"):
            assert outcome == (STOCK_BF16 if way == "bf16" else None)
        else:
            assert found in outcome.found
            assert "DSV41_MOE=0" in outcome.remedy


def test_a_bad_setting_that_the_engine_swallows_is_raised_again_by_a_layer(tmp_path):
    ways = "entry point", "entry point", "plain"
    table = "1-8=t1a,64-9=t16"
    first, again, layer = in_vllm("ways_in:take", tmp_path, *ways, DSV41_MOE_PLAN_TABLE=table)
    assert again == (None, 0)
    for refusal, hooks in (first, layer):
        assert (refusal.found.endswith("the range in '64-9=t16' is reversed"), hooks) == (True, 0)


def test_a_plugin_list_that_leaves_us_out_stops_a_server_with_both_remedies(tmp_path):
    with serve(tmp_path, configs.SMALL_GPT_OSS, gpu=False, VLLM_PLUGINS="other") as server:
        assert not server.started()
    log = server.log.read_text()
    assert server.process.returncode > 0
    assert "dsv41-moe refuses: VLLM_PLUGINS is 'other', which leaves this plugin out" in log
    assert "Remedy: add dsv41_moe to VLLM_PLUGINS, or set DSV41_MOE=0" in log


def test_a_plugin_that_fails_to_import_stops_a_server(tmp_path):
    broken = sources.broken_plugin(tmp_path / "broken", "__init__.py")
    with serve(tmp_path, configs.SMALL_GPT_OSS, gpu=False, PYTHONPATH=broken) as server:
        assert not server.started()
    log = server.log.read_text()
    assert server.process.returncode > 0
    assert "dsv41-moe refuses: its plugin for vllm failed to import" in log
    assert "a_library_that_is_gone" in log
