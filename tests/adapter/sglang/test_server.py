"""A real SGLang server with no flag of ours, which finds the plugin by its entry point."""

import re
from urllib.error import HTTPError

import pytest

from dsv41_moe.adapter.sglang.target import SGLANG
from tests.adapter import configs, sources, tapes
from tests.adapter.sglang.server import serve

pytestmark = pytest.mark.sglang

LENGTHS = {"cpu": (3, 21), "cuda": (1, 9, 40, 300, 513, 1025, 3001)}
NEW_TOKENS = 3
PROBE = "tests.adapter.sglang.probe:register"
ADMIN = {"Authorization": "Bearer test"}


def generate(server, *lengths):
    prompts = [[3 + (7 * index + length) % 200 for index in range(length)] for length in lengths]
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    answers = server.request("/generate", {"input_ids": prompts, "sampling_params": greedy})
    return [answer["output_ids"] for answer in answers]


def state(server):
    return server.request("/server_info", **ADMIN)["internal_states"][0]


@pytest.mark.parametrize("release", sources.SGLANG_RELEASES)
def test_prefill_and_decode_run_on_our_backend_and_an_update_is_refused(device, release, tmp_path):
    gpu = device == "cuda"
    config = configs.GPT_OSS if gpu else configs.SMALL_GPT_OSS
    options = {"plugin": PROBE, "path": [sources.release_folder(release, SGLANG)]}
    with serve(tmp_path, config, "--admin-api-key=test", gpu=gpu, **options) as server:
        assert server.started(), server.log.read_text()[-6000:]
        state(server)
        answers = generate(server, *LENGTHS[device])
        found, before = state(server), generate(server, 5)
        with pytest.raises(HTTPError) as update:
            server.request("/update_weights_from_disk", {"model_path": str(tmp_path)}, **ADMIN)
        assert b"its weights are being loaded a second time" in update.value.read()
        assert generate(server, 5) == before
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


@pytest.mark.gpu
def test_a_draft_model_and_its_target_both_run_on_our_kernels(tmp_path):
    flags = "--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={tmp_path}"
    flags += (
        "--speculative-num-steps=2",
        "--speculative-eagle-topk=1",
        "--speculative-num-draft-tokens=3",
    )
    with serve(tmp_path, configs.GPT_OSS, *flags, gpu=True, plugin=PROBE) as server:
        assert server.started(), server.log.read_text()[-6000:]
        state(server)
        generate(server, 9, 40)
        found = state(server)
    print(*re.findall(r"dsv41-moe: .*", server.log.read_text()), *found["tapes"], sep="\n")
    assert server.log.read_text().count("4 of 4 expert layers converted") == 2
    assert (len(found["tapes"]), found["compiled"]) == (8, [])
    tapes.check(found["tapes"], "hopper", "bf16")
