"""Real servers on the CPU whose ranks cannot map one another's ledgers."""

import os
from urllib.error import HTTPError

import pytest

from dsv41_moe.adapter.cli.engines import driver
from dsv41_moe.adapter.gates.drill import comes_true
from tests.adapter.cli.command import run_json
from tests.adapter.hosts.cluster import Layout, launch

STAGES, SHARDS = [[0], [1]], [[0, 1], [0, 1]]
VLLM_NODES = "--nnodes=2 --master-addr=127.0.0.1 --master-port={port}"
VLLM_OWN = "--node-rank=0", "--node-rank=1 --headless"
VLLM_DP = "-dp=2 --data-parallel-address=127.0.0.1 --data-parallel-rpc-port={port}"
SGLANG_NODES = "--nnodes=2 --dist-init-addr=127.0.0.1:{port}"
SGLANG_OWN = "--node-rank=0", "--node-rank=1"
SGLANG_PP = "--pp-size=2 --disable-hybrid-swa-memory"  # a stage has one kind of attention
LAYOUTS = {
    "vllm-dp": Layout(
        "vllm",
        f"{VLLM_DP} --data-parallel-size-local=1 --enable-expert-parallel",
        ("--api-server-count=1", "--headless --data-parallel-start-rank=1"),
        SHARDS,
    ),
    "vllm-pp": Layout("vllm", f"{VLLM_NODES} -pp=2", VLLM_OWN, STAGES),
    "vllm-tp": Layout("vllm", f"{VLLM_NODES} -tp=2", VLLM_OWN, SHARDS),
    "vllm-ray-pp": Layout("vllm", "--distributed-executor-backend=ray -pp=2", ("",), STAGES, True),
    "vllm-ray-dp": Layout("vllm", f"{VLLM_DP} --data-parallel-backend=ray", ("",), SHARDS, True),
    "sglang-dp": Layout(
        "sglang", f"{SGLANG_NODES} --tp-size=2 --attn-dp-size=2 --ep-size=2", SGLANG_OWN, SHARDS
    ),
    "sglang-pp": Layout("sglang", f"{SGLANG_NODES} {SGLANG_PP}", SGLANG_OWN, STAGES),
    "sglang-ray-pp": Layout("sglang", f"--use-ray {SGLANG_PP}", ("",), STAGES, True),
    "sglang-replicas": Layout("sglang", "--dp-size=2", ("",), SHARDS),
}
ALWAYS = "vllm-dp"


def case(name):
    marks = [getattr(pytest.mark, LAYOUTS[name].engine)] + [pytest.mark.slow] * (name != ALWAYS)
    return pytest.param(LAYOUTS[name], id=name, marks=marks)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from dsv41_moe.adapter.demo.tiny import write_tiny

    return write_tiny(tmp_path_factory.mktemp("tiny"))


def generate(server, engine, prompt, count, replica=0):
    path, body = driver(engine).completion(prompt, count, os.urandom(4).hex())
    if engine == "sglang":
        body |= {"stream": False, "routed_dp_rank": replica}
        return server.request(path, body)["output_ids"]
    headers = {"X-data-parallel-rank": str(replica)}
    return server.request(path, body | {"stream": False}, **headers)["choices"][0]["token_ids"]


def shown(server, field):
    ranks = run_json("status", server.url).get("ranks", [])
    return {rank["rank"]: [layer[field] for layer in rank["layers"]] for rank in ranks}


def logs(nodes):
    return "\n".join(node.log.read_text()[-8000:] for node in nodes)


@pytest.mark.parametrize("layout", [case(name) for name in LAYOUTS])
def test_hosts_give_one_ranks_tokens_show_every_rank_and_stop_on_a_far_fault(
    layout, tiny, tmp_path
):
    count = len(tiny.expected_tokens)
    apart = int("--dp-size" in layout.flags)  # rank 1 is then rank 0 of a world of its own
    with launch(layout, tiny.folder, tmp_path) as nodes:
        head = nodes[0]
        assert head.started(), logs(nodes)
        for replica in range(2 if "dp" in layout.flags else 1):
            tokens = generate(head, layout.engine, tiny.prompt, count, replica)
            assert tokens == tiny.expected_tokens

        assert comes_true(lambda: len(shown(head, "name")) == 2)
        names = shown(head, "name")
        numbers = {rank: [int(name.split(".")[2]) for name in names[rank]] for rank in names}
        assert numbers == dict(enumerate(layout.layers))
        before = shown(head, "calls")[1][-1]
        generate(head, layout.engine, [2], 1, apart)
        assert comes_true(lambda: shown(head, "calls")[1][-1] > before)

        (tmp_path / "fault").write_text(f"{1 - apart} {names[1][-1]}")
        with pytest.raises(HTTPError) as failure:
            generate(head, layout.engine, [2], 1, apart)
        assert failure.value.code == 500
        assert f"fault 1 on rank 1 in layer {names[1][-1]}" in failure.value.read().decode()
        assert not head.healthy()
        assert comes_true(lambda: head.process.poll() is not None), logs(nodes)
        assert head.process.returncode != 0


@pytest.mark.parametrize("layout", [case(name) for name in ("vllm-pp", "sglang-pp")])
def test_a_stage_on_another_host_with_another_setting_is_named(layout, tiny, tmp_path):
    with launch(layout, tiny.folder, tmp_path, {"DSV41_MOE_SCRATCH_MB": "99"}) as nodes:
        assert not nodes[0].started()
    assert "DSV41_MOE_SCRATCH_MB is 99 on rank 1, and 2048 on" in nodes[0].log.read_text()


@pytest.mark.parametrize("layout", [case("vllm-tp")])
def test_a_front_end_stops_a_core_that_is_stuck_after_a_fault(layout, tiny, tmp_path):
    import psutil

    with launch(layout, tiny.folder, tmp_path) as nodes:
        head = nodes[0]
        assert head.started(), logs(nodes)
        assert generate(head, "vllm", tiny.prompt, 4) == tiny.expected_tokens[:4]
        (tmp_path / "fault").write_text(f"1 {shown(head, 'name')[1][0]}")
        with pytest.raises(HTTPError):
            generate(head, "vllm", [2], 1)
        children = psutil.Process(head.process.pid).children()
        (core,) = (each for each in children if "EngineCo" in each.name())
        core.suspend()
        assert comes_true(lambda: head.process.poll() is not None), logs(nodes)
        assert head.process.returncode != 0
