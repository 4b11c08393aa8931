"""Capacities, graph coverage and the backend's name come from SGLang's own settings."""

import pytest

from dsv41_moe.adapter.planning import cover, ungraphed_batches
from dsv41_moe.adapter.planning.launch import Launch
from dsv41_moe.adapter.sglang.defaults import DEFAULTS
from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter import sources
from tests.adapter.apart import in_sglang
from tests.adapter.configs import DEEPSEEK_V41 as V41
from tests.adapter.configs import GPT_OSS

pytestmark = pytest.mark.sglang

DSPARK = {"tp_size": 4, "speculative_algorithm": "DSPARK"}
EAGLE = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
CASES = {
    "gpt-oss": (GPT_OSS, {}),
    "gpt-oss tp4": (GPT_OSS, {"tp_size": 4}),
    "small": (GPT_OSS, {"chunked_prefill_size": 600, "max_running_requests": 21}),
    "v41": (V41, {"tp_size": 4}),
    "dspark": (V41, DSPARK),
    "v41 ep": (V41, {"tp_size": 8, "ep_size": 8}),
    "gpt-oss ep": (GPT_OSS, {"tp_size": 8, "ep_size": 2}),
    "dp": (V41, {"tp_size": 8, "attn_dp_size": 4, "max_running_requests": 45}),
    "dp prefill": (GPT_OSS, {"tp_size": 2, "attn_dp_size": 2}),
    "dp ep": (V41, {"tp_size": 8, "attn_dp_size": 8, "ep_size": 8}),
    "many": (GPT_OSS, {"max_running_requests": 1000}),
    "odd chunk": (GPT_OSS, {"tp_size": 3, "attn_dp_size": 3}),
    "eagle": (GPT_OSS, EAGLE),
    "few graphs": (V41, DSPARK | {"cuda_graph_bs_decode": [1, 3, 9]}),
    "mended": (V41, DSPARK | {"cuda_graph_max_bs_decode": 256}),
    "no graphs": (GPT_OSS, {"disable_cuda_graph": True, "chunked_prefill_size": -1}),
    "marlin": (V41, DSPARK | {"moe_runner_backend": "marlin"}),
    "pool": (V41, DSPARK | {"moe_runner_backend": "flashinfer_mxfp4"}),
    "draft marlin": (V41, DSPARK | {"speculative_moe_runner_backend": "marlin"}),
}
WIDTHS = {"dspark": (6, [5, 6]), "few graphs": (6, [5, 6]), "eagle": (4, [1, 4])}


@pytest.fixture(scope="module", params=sources.SGLANG_CASES)
def resolved(request, tmp_path_factory):
    source = sources.release_folder(request.param, SGLANG)
    found = in_sglang("graphs:resolve", tmp_path_factory.mktemp("model"), CASES, source=source)
    return found | {"release": request.param}


@pytest.mark.parametrize("case", ["gpt-oss", "small", "v41", "no graphs", *WIDTHS])
def test_every_graph_that_the_engine_captures_has_a_capacity(resolved, case):
    (decode, prefill), (width, drafts) = resolved[case]["captured"], WIDTHS.get(case, (1, []))
    assert cover(resolved[case]["target"]).rows == {width * batch for batch in decode} | {*prefill}
    assert cover(resolved[case]["draft"]).rows >= {w * batch for w in drafts for batch in decode}
    assert bool(decode) == (case != "no graphs")


@pytest.mark.parametrize(("case", "groups"), [("dp", 4), ("dp prefill", 2)])
def test_under_data_parallel_attention_a_graph_has_the_rows_of_every_group(resolved, case, groups):
    (decode, prefill), limits = resolved[case]["captured"], resolved[case]["target"]
    assert cover(limits).rows >= {groups * rows for rows in (*decode, *prefill)}
    assert limits.gather.rows(limits.max_tokens) == 8192  # SGLang gives each group a share
    assert resolved[case]["objections"] == (None, None)


def test_the_token_limit_is_the_chunk_or_else_the_prefill_budget(resolved):
    limits = [resolved[case]["target"].max_tokens for case in ("gpt-oss", "small", "no graphs")]
    assert limits == [8192, 600, 16384]


def test_batches_with_no_graph_are_named_with_a_flag_that_mends_them(resolved):
    few, usual = resolved["few graphs"]["target"], resolved["gpt-oss"]["target"]
    assert ungraphed_batches(few) == list(range(10, 257))
    assert "--cuda-graph-max-bs-decode 256" in few.graph_remedy
    assert ungraphed_batches(resolved["mended"]["target"]) == []
    assert ungraphed_batches(usual)[0] == 257  # although a prefill graph could hold its rows


@pytest.mark.parametrize(
    ("case", "kind", "launch"),
    [
        ("gpt-oss", "gpt-oss", Launch()),
        ("gpt-oss tp4", "gpt-oss", Launch(4)),
        ("small", "gpt-oss", Launch(max_tokens=600, max_requests=21)),
        ("eagle", "gpt-oss", Launch(spec_tokens=3)),
        ("v41", "deepseek", Launch(4)),
        ("dspark", "deepseek", Launch(4, spec_tokens=5)),
        ("many", "gpt-oss", Launch(max_requests=1000)),
        ("dp", "deepseek", Launch(8, max_requests=45, data_parallel=4)),
        ("dp prefill", "gpt-oss", Launch(2, data_parallel=2)),
        ("dp ep", "deepseek", Launch(8, True, data_parallel=8)),
        ("odd chunk", "gpt-oss", Launch(3, data_parallel=3)),
    ],
)
def test_the_plan_command_assumes_what_the_engine_would_choose(resolved, case, kind, launch):
    if resolved["release"] == "0.5.23" and case in ("many", "dp"):
        pytest.skip("the command follows 1.0, whose graphs reach --max-running-requests")
    assert DEFAULTS.limits(launch, kind, False) == resolved[case]["target"]
    if case == "dspark":
        assert DEFAULTS.limits(launch, kind, True) == resolved[case]["draft"]


def test_the_benchmarks_peer_is_the_backend_that_a_server_would_choose(resolved):
    assert resolved["defaults"] == [resolved[case]["backend"] for case in ("gpt-oss", "v41")]


def test_a_backend_is_refused_only_if_the_user_named_it_and_we_are_not_it(resolved):
    assert resolved["v41"]["backend"] == "flashinfer_mxfp4"
    for case in ("gpt-oss", "v41", "dspark", "v41 ep", "gpt-oss ep", "pool"):
        assert resolved[case]["objections"] == (None, None)
    assert (
        resolved["marlin"]["objections"] == ("it is set up with --moe-runner-backend marlin",) * 2
    )
    draft = "it is set up with --speculative-moe-runner-backend marlin"
    assert resolved["draft marlin"]["objections"] == (None, draft)
