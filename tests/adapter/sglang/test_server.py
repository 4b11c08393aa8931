"""A real SGLang server with no flag of ours, which finds the plugin by its entry point."""

import re
import time
from functools import partial

import pytest

from dsv41_moe.adapter.sglang.target import SGLANG
from dsv41_moe.adapter.status.metrics import MIRROR_SECONDS
from tests.adapter import configs, sources, tapes
from tests.adapter.server import assert_stops_on_a_fault, shown_layers
from tests.adapter.sglang.server import PROBE, serve
from tests.adapter.sglang.updating import assert_updates_and_goes_back

pytestmark = pytest.mark.sglang

LENGTHS = {"cpu": (3, 21), "cuda": (1, 9, 40, 300, 513, 1025, 3001)}
NEW_TOKENS = 3
ADMIN = {"Authorization": "Bearer test"}


def generate(server, *lengths):
    prompts = [[3 + (7 * index + length) % 200 for index in range(length)] for length in lengths]
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    answers = server.request("/generate", {"input_ids": prompts, "sampling_params": greedy})
    return [answer["output_ids"] for answer in answers]


def state(server):
    return server.request("/server_info", **ADMIN)["internal_states"][0]


def settled(server):
    time.sleep(4 * MIRROR_SECONDS)
    return shown_layers(server)


@pytest.mark.parametrize("release", sources.SGLANG_CASES)
def test_prefill_and_decode_run_on_our_backend_through_an_update(device, release, tmp_path):
    gpu = device == "cuda"
    config = configs.GPT_OSS if gpu else configs.SMALL_GPT_OSS
    options = {"plugin": PROBE, "path": [sources.release_folder(release, SGLANG)]}
    flags = "--admin-api-key=test", "--enable-metrics"
    with serve(tmp_path, config, *flags, gpu=gpu, **options) as server:
        assert server.started(), server.log.read_text()[-6000:]
        state(server)
        shown = settled(server)
        answers = generate(server, *LENGTHS[device])
        found = state(server)
        tapes.assert_counted(shown, settled(server), found["tapes"])
        assert_updates_and_goes_back(server, tmp_path, config, ADMIN)
        assert_stops_on_a_fault(server, found["ledger"], partial(generate, server, 5))
    log, layers = server.log.read_text(), config["num_hidden_layers"]
    print(*re.findall(r"dsv41-moe: .*", log), *found["tapes"], sep="\n")

    assert list(map(len, answers)) == [NEW_TOKENS] * len(LENGTHS[device])
    assert f"SGLang {release} has a built-in pin" in log
    assert f"{layers} of {layers} expert layers converted" in log
    assert "chunk 512" in log
    assert len(found["tapes"]) == layers
    tapes.check(found["tapes"], "hopper" if gpu else "reference", "bf16")
    assert {layer["eager_calls"] == 0 for layer in found["tapes"]} == {gpu}
    assert found["compiled"] == []
    assert "dsv41_moe" not in found


@pytest.mark.gpu
def test_a_draft_model_and_its_target_both_run_on_our_kernels(tmp_path):
    flags = "--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={tmp_path}"
    flags += (
        "--enable-metrics",
        "--speculative-num-steps=2",
        "--speculative-eagle-topk=1",
        "--speculative-num-draft-tokens=3",
    )
    with serve(tmp_path, configs.GPT_OSS, *flags, gpu=True, plugin=PROBE) as server:
        assert server.started(), server.log.read_text()[-6000:]
        state(server)
        generate(server, 9, 40)
        found, shown = state(server), settled(server)
    assert [each["name"].startswith("draft:") for each in shown] == [True] * 4 + [False] * 4
    print(*re.findall(r"dsv41-moe: .*", server.log.read_text()), *found["tapes"], sep="\n")
    assert server.log.read_text().count("4 of 4 expert layers converted") == 2
    assert (len(found["tapes"]), found["compiled"]) == (8, [])
    tapes.check(found["tapes"], "hopper", "bf16")
