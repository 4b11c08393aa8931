"""`vllm serve`, with dummy weights."""

from dsv41_moe.adapter.vllm.driver import Vllm
from tests.adapter.server import launch

SMALL = (
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--max-model-len=4096",
    "--max-num-seqs=8",
    "--gpu-memory-utilization=0.1",
)
# vLLM's torch.compile passes need the torch that it pins. CUDA graphs do not.
NO_COMPILE = ("-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY")
PROBE = "--worker-extension-cls=tests.adapter.vllm.probe.Probe"
ON_A_GPU = ("--kv-cache-memory-bytes=2000000000",)
ON_A_CPU = (
    "--kv-cache-memory-bytes=100000000",
    "--worker-cls=dsv41_moe.adapter.vllm.cpu.StandInWorker",
    "--enforce-eager",
    '--compilation-config={"custom_ops": ["none"]}',
)


def serve(folder, config, *flags, gpu, through=(), **variables):
    command = [
        *through,
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        *SMALL,
        *(ON_A_GPU if gpu else ON_A_CPU),
    ]
    return launch(folder, config, [*command, *flags], Vllm().environment(gpu=gpu) | variables)


def ask_worker(server, method):
    (result,) = server.request("/collective_rpc", {"method": method})["results"]
    return result
