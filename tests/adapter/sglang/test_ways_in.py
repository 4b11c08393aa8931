"""Every way into a real SGLang runs the checks first, and what it swallows still stops it."""

import pytest

from tests.adapter import configs, sources
from tests.adapter.apart import in_sglang
from tests.adapter.sglang.server import serve

pytestmark = pytest.mark.sglang

FOUND = {
    "entry point": None,
    "pool": "run_experts",
    "deepseek": "Dsv41Method",
    "gpt-oss": "Dsv41Method",
    "bf16": "UnquantizedFusedMoEMethod",
}
LAYER_FIRST = ("deepseek", "pool", "entry point", "bf16", "gpt-oss")
POOL_FIRST = ("pool", "gpt-oss", "bf16", "deepseek", "entry point")
RENAMED = ("srt/layers/moe/moe_runner/base.py", "def get_fused_func", "def find_fused_func")


@pytest.mark.parametrize("ways", [LAYER_FIRST, POOL_FIRST], ids=["layer first", "pool first"])
def test_a_process_that_skips_the_entry_point_is_patched_in_both_places_at_once(ways):
    assert in_sglang("ways_in:take", *ways, SGLANG_PLUGINS="") == [(FOUND[w], True) for w in ways]


@pytest.mark.parametrize(("ways", "fault"), [(LAYER_FIRST, "drift"), (POOL_FIRST, "wrong pin")])
def test_a_failed_check_patches_nothing_and_refuses_mxfp4_alone(tmp_path, ways, fault):
    if fault == "drift":
        found = f"{sources.SGLANG_LOAD_W13} has changed"
        options = {"source": sources.edited_sglang(tmp_path, sources.SGLANG_SWAPPED)}
    else:
        found, options = "pins vllm 0.36.0", {"DSV41_MOE_PIN": str(sources.VLLM_PIN)}
    for way, (outcome, hooked) in zip(
        ways, in_sglang("ways_in:take", *ways, **options), strict=True
    ):
        assert not hooked
        if way in ("entry point", "bf16"):
            assert outcome == FOUND[way]
        else:
            assert found in outcome.found
            assert "DSV41_MOE=0" in outcome.remedy


def stopped(folder, *flags, **options):
    """The log of a server that must not start."""
    with serve(folder, configs.SMALL_GPT_OSS, *flags, gpu=False, **options) as server:
        assert not server.started()
        assert server.process.returncode not in (0, None)
    return server.log.read_text()


def test_a_bad_setting_stops_a_server_at_once_with_no_traceback(tmp_path):
    log = stopped(tmp_path, DSV41_MOE_PRECISON="fp8")
    assert "dsv41-moe refuses: DSV41_MOE_PRECISON is not a setting" in log
    assert "spell it DSV41_MOE_PRECISION" in log
    assert "Traceback" not in log


def test_drift_that_renames_a_hooked_symbol_stops_a_server(tmp_path):
    log = stopped(tmp_path, path=[sources.edited_sglang(tmp_path / "source", RENAMED)])
    assert "dsv41-moe refuses: SGLang 1.0.2 has drifted from its pin" in log
    assert "FusedOpPool.get_fused_func is missing" in log


def test_a_plugin_list_that_leaves_us_out_stops_a_server(tmp_path):
    log = stopped(tmp_path, SGLANG_PLUGINS="rig")
    assert "dsv41-moe refuses: SGLANG_PLUGINS is 'rig', which leaves this plugin out" in log


def test_a_backend_that_the_user_names_stops_a_server(tmp_path):
    log = stopped(tmp_path, "--moe-runner-backend=triton")
    assert "layers.0.mlp.experts: it is set up with --moe-runner-backend triton" in log


@pytest.mark.parametrize(
    ("module", "found"),
    [
        ("__init__.py", "its plugin for sglang failed to import"),
        ("drift/build.py", "its plugin for sglang failed to import"),
        ("sglang/hooks.py", "its patch for SGLang failed to load"),
    ],
)
def test_a_plugin_that_fails_to_import_stops_a_server(tmp_path, module, found):
    log = stopped(tmp_path, path=[sources.broken_plugin(tmp_path / "broken", module)])
    assert f"dsv41-moe refuses: {found}" in log
    assert "a_library_that_is_gone" in log


def test_a_setting_that_does_not_reach_the_schedulers_stops_a_server(tmp_path):
    through = "tests.adapter.forgetful", "DSV41_MOE_SCRATCH_MB"
    log = stopped(tmp_path, through=through, DSV41_MOE_SCRATCH_MB="99")
    assert "DSV41_MOE_SCRATCH_MB is 2048 on rank 0, and 99 on the front end" in log
