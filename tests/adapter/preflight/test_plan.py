"""`dsv41-moe plan` and `check MODEL`, on configurations as people have them."""

import json
import subprocess
import sys

import pytest

from tests.adapter import configs
from tests.adapter.cli.command import failures, run, run_json

V41 = configs.DEEPSEEK_V41 | {
    "text_config": configs.DEEPSEEK_V41["text_config"] | {"moe_intermediate_size": 2304}
}
GPT_OSS = configs.SMALL_GPT_OSS | {"num_experts_per_tok": 4}
INT4 = {"weights": {"type": "int", "num_bits": 4, "group_size": 32}, "targets": ["Linear"]}
MX_A8 = configs.QUANTIZATION["compressed-tensors-a8"]["config_groups"]["group_0"]


def in_groups(*groups):
    quantization = {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}
    return configs.QWEN3 | {"quantization_config": quantization}


MIXED = in_groups(INT4, MX_A8 | {"targets": ["re:.*mlp.experts.*"]})
SIZES = ("role", "experts", "hidden", "intermediate", "top_k", "precision")


def geometries(*arguments, **variables):
    return run_json("plan", *arguments, **variables)["geometries"]


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (V41, "--tp 8", [("target", 384, 5120, 288, 6, "fp8")]),
        (V41, "--tp 8 --ep", [("target", 48, 5120, 2304, 6, "fp8")]),
        (
            V41,
            "--tp 4 --spec-tokens 5",
            [("target", 384, 5120, 576, 6, "fp8"), ("draft", 128, 5120, 576, 3, "fp8")],
        ),
        (GPT_OSS, "--tp 2 --spec-tokens 3", [("target", 8, 256, 96, 4, "bf16")]),
        (configs.DEEPSEEK_V4_PRO, "--tp 8", [("target", 384, 7168, 384, 6, "fp8")]),
        (configs.KIMI_K3, "--tp 16", [("target", 896, 3584, 192, 16, "bf16")]),
        (configs.QWEN3, "--tp 16 --quantization MXFP4", [("target", 128, 2048, 64, 8, "bf16")]),
        (
            GPT_OSS | {"quantization_config": {"quant_method": "MXFP4"}},
            "",
            [("target", 8, 256, 160, 4, "bf16")],
        ),
        (
            configs.QWEN3 | {"compression_config": MIXED["quantization_config"]},
            "",
            [("target", 128, 2048, 768, 8, "fp8")],
        ),
        (MIXED, "", [("target", 128, 2048, 768, 8, "fp8")]),
        (GPT_OSS, "--tp 3 --ep", [("target", n, 256, 160, 4, "bf16") for n in (3, 2)]),
    ],
)
def test_each_geometry_is_as_a_rank_has_it(model, config, flags, expected):
    planned = geometries(model(config), *flags.split())
    assert [tuple(plan[key] for key in SIZES) for plan in planned] == expected
    for plan in planned:
        assert (plan["chunk"], plan["dropped"], plan["uncovered_rows"]) == (8192, [], [])


def test_uncovered_graphs_and_dropped_capacities_are_named(model):
    arguments = (model(V41), "--tp=4", "--graph-bs=1-8,10,12,14,16,17-32", "--spec-tokens=5")
    arguments += ("--max-tokens=65536", "--max-requests=40")
    variables = {"DSV41_MOE_GRAPH_BS": "1-8,10,12,14,16"}
    target, draft = geometries(*arguments, **variables)
    assert target["uncovered_rows"] == [6 * batch for batch in range(17, 33)]
    assert draft["uncovered_rows"] == [5 * batch for batch in range(17, 33)]
    assert (target["chunk"], target["dropped"]) == (21846, [65536])
    text = run("plan", *arguments, **variables).stdout
    for phrase in ("capacities 65536", "graphs of 102,108,", "batches of 33-40 requests"):
        assert phrase in text
    assert "-cc.max_decode_cudagraph_capture_requests=40" in text


@pytest.mark.parametrize(
    ("config", "flags", "found"),
    [
        (V41, "--graph-bs 9-1", "--graph-bs is '9-1'"),
        (V41 | {"expert_dtype": "fp8"}, "", "quant_method 'fp8', expert_dtype 'fp8', and has no"),
        (configs.QWEN3 | {"num_experts": None}, "", "has no routed experts"),
        (GPT_OSS | {"model_type": None}, "", "has no model_type"),
        (GPT_OSS | {"num_experts_per_tok": 9}, "", "a whole number from 1 to 8,"),
        (GPT_OSS | {"num_local_experts": 10**9}, "", "gives num_local_experts as 1000000000"),
        (GPT_OSS | {"num_hidden_layers": 10**9}, "", "gives num_hidden_layers as 1000000000"),
        (GPT_OSS | {"intermediate_size": 10**400}, "--tp 3", "gives intermediate_size as 1000"),
        (GPT_OSS | {"hidden_size": 256.0}, "", "gives hidden_size as 256.0"),
        (GPT_OSS | {"swiglu_limit": "7.0"}, "", "gives swiglu_limit as '7.0'"),
        (GPT_OSS | {"swiglu_limit": float("nan")}, "", "gives swiglu_limit as nan"),
        (configs.changed(V41, dspark_n_routed_experts=2), "", "dspark_num_experts_per_tok as 3"),
        (
            configs.changed(V41, moe_intermediate_size=None, intermediate_size=18432),
            "",
            "has no moe_intermediate_size",
        ),
        (in_groups(INT4), "", "type 'int', num_bits 4, group_size 32"),
        (in_groups(MX_A8 | {"input_activations": {"num_bits": "8"}}), "", "`$.num_bits`"),
        (GPT_OSS | {"quantization_config": None}, "", "is not quantised"),
        (GPT_OSS | {"quantization_config": "mxfp4"}, "", "gives quantization_config as 'mxfp4'"),
        (GPT_OSS | {"hidden_size": None}, "", "has no routed_expert_hidden_size or hidden_size"),
        (GPT_OSS | {"hidden_size": "256"}, "", "gives hidden_size as '256'"),
        (GPT_OSS | {"hidden_size": 250}, "", "the hidden size is 250"),
        (GPT_OSS | {"hidden_act": "gelu"}, "", "is 'gelu'"),
        (configs.QWEN3, "", "pass --quantization mxfp4"),
        (in_groups(INT4), "--quantization mxfp4", "Remedy: choose another checkpoint"),
        (in_groups(INT4, MX_A8 | {"targets": ["re:.*shared_experts.*"]}), "", "has no MXFP4"),
        (in_groups(None, 3), "", "has no MXFP4"),
        (configs.MIMO | {"swiglu_limits": [0, 7]}, "", "a limit after the sigmoid"),
        (configs.MIMO | {"mlp_hidden_act": "relu2"}, "", "is 'relu2'"),
        (configs.MIMO | {"model_type": "ergo"}, "", "sums the experts in a way of its own"),
        ([], "", "it is not a JSON object"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_cause(model, config, flags, found):
    assert found in run_json("plan", model(config), *flags.split())["error"]


def test_sglang_has_limits_formats_and_shards_of_its_own(model):
    def plan(config, *flags):
        return run_json("plan", model(config), "--engine=sglang", *flags)

    target, draft = plan(V41, "--tp=8", "--spec-tokens=5", "--max-requests=3")["geometries"]
    assert (target["intermediate"], target["capacities"][:4]) == (288, [6, 12, 18, 128])
    assert {5, 10, 15} <= set(draft["capacities"])
    assert "3 ranks get 2.66667 of 8 experts" in plan(GPT_OSS, "--tp=3", "--ep")["error"]
    assert "SGLang does not serve" in plan(GPT_OSS | {"model_type": "granitemoe"})["error"]
    mixed = {"quant_method": "fp8", "routed_experts_quant_method": "mxfp4"}
    assert (
        plan(configs.QWEN3 | {"quantization_config": mixed})["geometries"][0]["precision"] == "bf16"
    )


@pytest.mark.parametrize(
    ("config", "flags", "found", "remedy"),
    [
        (V41, "--tp 5", "get 460.8 of the 2304", "choose --tp among 1, 2, 4, 8"),
        (V41, "--tp 16", "get 144 of", "choose --tp among 1, 2, 4, 8, or pass --ep"),
        (GPT_OSS, "--tp 9 --ep", "of 8 experts", "choose --tp among 1, 2, 4"),
        (V41, "--dp 16", "get 144 of", "pass --ep, or choose another --dp"),
        (
            V41,
            "--engine sglang --tp 3 --ep --spec-tokens 5",
            "of 128 experts",
            "choose --tp among 1, 2, 4, 8, 16, 32, 64",
        ),
        (
            V41,
            "--engine sglang --dp 4",
            "--dp 4 does not divide --tp 1",
            "choose --tp among 4, 8, or choose another --dp",
        ),
    ],
)
def test_a_split_that_does_not_divide_is_refused_with_those_that_do(
    model, config, flags, found, remedy
):
    error = run_json("plan", model(config), *flags.split())["error"]
    assert found in error
    assert error.endswith(f"Remedy: {remedy}.")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tp 2", (384, 288, 4096)),
        ("--tp 2 --ep", (48, 2304, 4096)),
        ("--engine sglang --tp 8", (384, 288, 1024)),
        ("--engine sglang --tp 8 --ep", (48, 2304, 1024)),
    ],
)
def test_data_parallel_engines_share_a_layer(model, flags, expected):
    (plan,) = geometries(model(V41), "--dp=4", "--max-tokens=1024", *flags.split())
    assert (plan["experts"], plan["intermediate"], plan["chunk"]) == expected


def test_planning_imports_neither_torch_nor_an_engine(model):
    code = "import sys; sys.modules.update(torch=None, triton=None, vllm=None, sglang=None); "
    code += "from dsv41_moe.adapter.cli.app import app; app()"
    output = subprocess.check_output([sys.executable, "-c", code, "plan", model(V41), "--json"])
    assert json.loads(output)["geometries"][0]["intermediate"] == 2304


@pytest.mark.vllm
def test_check_says_whether_a_model_would_be_taken(model):
    assert failures("check", model(V41), "--tp=8") == {}
    assert "5 ranks get" in failures("check", model(V41), "--tp=5")["model"]
    assert "of 64 attention heads" in failures("check", model(V41), "--tp=3")["model"]
    assert "no routed experts" in failures("check", model({"model_type": "llama"}))["model"]
