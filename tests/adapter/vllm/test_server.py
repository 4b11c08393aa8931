"""A real `vllm serve`, which finds the plugin by its entry point."""

import re
from functools import partial
from typing import NamedTuple

import pytest
import torch

from tests.adapter import configs, tapes
from tests.adapter.server import assert_stops_on_a_fault, shown_layers
from tests.adapter.vllm.server import NO_COMPILE, PROBE, ask_worker, serve

pytestmark = pytest.mark.vllm

NEW_TOKENS = 12
PROMPTS = [
    [3 + (7 * index + length) % 200 for index in range(length)] for length in (1, 9, 40, 300)
]
# On the CPU, and on a GPU.
ODD_LENGTHS = (
    (3, 77),
    (1, 3, 5, 7, 11, 17, 31, 43, 65, 97, 129, 193, 257, 391, 513, 769, 1025, 2047, 3001, 4001),
)
DSPARK = '--speculative-config={"method": "dspark", "num_speculative_tokens": 5}'


def odd_request(length):
    return {"prompt": [3 + (length + 11 * index) % 200 for index in range(length)], "max_tokens": 2}


class Model(NamedTuple):
    config: dict
    flags: tuple
    precision: str
    experts: list
    """Of each expert layer."""


MODELS = {
    "cpu": Model(configs.SMALL_GPT_OSS, (), "bf16", [8] * 2),
    "gpt-oss": Model(
        configs.GPT_OSS, NO_COMPILE if torch.__version__ < "2.14" else (), "bf16", [32] * 4
    ),
    "v41": Model(configs.DEEPSEEK_V41, ("--language-model-only",), "fp8", [384] * 6),
    "v41-dspark": Model(
        configs.DEEPSEEK_V41, ("--language-model-only", DSPARK), "fp8", [384] * 6 + [128] * 3
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "cpu" else pytest.mark.gpu) for name in MODELS]
)
def test_completions_run_every_expert_layer_on_our_backend_with_no_late_compile(name, tmp_path):
    model, gpu = MODELS[name], name != "cpu"
    flags = *model.flags, PROBE
    flags += ("--jit-monitor-mode=error",)
    with serve(tmp_path, model.config, *flags, gpu=gpu, VLLM_SERVER_DEV_MODE="1") as server:
        assert server.started(), server.log.read_text()[-6000:]
        ask_worker(server, "clear_tapes")
        before = shown_layers(server)
        body = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
        answer = server.request("/v1/completions", body)
        layers = ask_worker(server, "read_tapes")
        tapes.assert_counted(before, shown_layers(server), layers)
        odd = [server.request("/v1/completions", body | odd_request(n)) for n in ODD_LENGTHS[gpu]]
        late = ask_worker(server, "late_work")
        request = partial(server.request, "/v1/completions", body)
        assert_stops_on_a_fault(server, late["ledger"], request)
    log = server.log.read_text()
    summaries = re.findall(r"dsv41-moe: .* expert layers converted.*", log)
    print(*re.findall(r"dsv41-moe: .*", log), *layers, late, sep="\n")

    assert [each["usage"]["prompt_tokens"] for each in odd] == list(ODD_LENGTHS[gpu])
    assert late["compiled"] == []
    assert late["scratch"] == [layers[0]["scratch"]]
    assert "has a built-in pin" in log
    assert ("JIT compilations during inference will use mode=error" in log) or not gpu

    backend = "hopper" if gpu else "reference"
    assert answer["usage"]["completion_tokens"] == NEW_TOKENS * len(PROMPTS)
    assert [layer["experts"] for layer in layers] == model.experts
    tapes.check(layers, backend, model.precision)
    counts = [model.experts.count(size) for size in dict.fromkeys(model.experts)]
    for summary, count in zip(summaries, counts, strict=True):
        assert f"{count} of {count} expert layers converted, precision {model.precision}" in summary
        assert f"backend {backend}" in summary


def test_a_server_never_falls_back_to_the_reference_backend(tmp_path):
    with serve(tmp_path, configs.SMALL_GPT_OSS, gpu=False, DSV41_MOE_BACKEND="") as server:
        assert not server.started()
    assert server.process.returncode > 0
    log = server.log.read_text()
    assert re.search(r"dsv41-moe refuses: layer \S*layers\.0\.mlp\.experts: the device is cpu", log)
    assert "Remedy: serve on an H100 or H200, or set DSV41_MOE=0" in log


def test_a_setting_that_does_not_reach_the_workers_stops_a_server(tmp_path):
    through = "tests.adapter.forgetful", "DSV41_MOE_SCRATCH_MB"
    variables = {"DSV41_MOE_SCRATCH_MB": "99", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with serve(tmp_path, configs.SMALL_GPT_OSS, gpu=False, through=through, **variables) as server:
        assert not server.started()
    assert server.process.returncode > 0
    found = "DSV41_MOE_SCRATCH_MB is 2048 on rank 0, and 99 on the front end"
    assert found in server.log.read_text()
