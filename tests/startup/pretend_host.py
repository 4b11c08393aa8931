"""Runs in each process that has PRETEND_HOST, and lets it map only the ledgers of that host.

Each of Ray's workers is a host of its own. While the file PRETEND_FAULT holds a rank's number and
a layer's name, that layer gets an id that names no expert.
"""

import os
import sys
import zlib
from pathlib import Path

from dsv41_moe.adapter.drift.imports import after_import

_SPARE_WORD = 15
_IN_RAY = any(argument.endswith("default_worker.py") for argument in sys.orig_argv)
if _IN_RAY:
    os.environ["PRETEND_HOST"] = f"actor {os.getpid()}"


def _part_ledgers():
    ledger = sys.modules["dsv41_moe.adapter.status.ledger"]
    create, reach = ledger.Ledger.create, ledger.Ledger.open

    def mark():
        return zlib.crc32(ledger.this_host().encode())

    def create_here():
        made = create()
        made.words[_SPARE_WORD] = mark()
        return made

    def reach_if_here(address):
        if (found := reach(address)).words[_SPARE_WORD] != mark():
            raise FileNotFoundError("it is on another host")
        return found

    ledger.this_host = lambda: os.environ["PRETEND_HOST"]
    ledger.Ledger.create, ledger.Ledger.open = create_here, reach_if_here


def _spoil_ids():
    from dsv41_moe.adapter.layer.life import Layer
    from dsv41_moe.adapter.status.ranks import own_rank

    def run(self, tokens, topk_ids, *rest, stock=Layer.run, **options):
        order = Path(os.environ["PRETEND_FAULT"])
        if order.exists() and order.read_text() == f"{own_rank()} {self.spec.name}":
            topk_ids = topk_ids.clone()
            topk_ids[:, 0] = 9999
        return stock(self, tokens, topk_ids, *rest, **options)

    Layer.run = run


def _give_ray_a_device():
    """vLLM asks Ray for the resource of this name, which the tests' Ray is told that it has."""
    sys.modules["vllm.platforms.cpu"].CpuPlatform.ray_device_key = "GPU"


def _share_a_numa_node():
    """vLLM takes the number of the GPU that Ray gave a CPU worker for that of a NUMA node."""
    resources = sys.modules["vllm.utils.cpu_resource_utils"]
    nodes = resources.get_worker_memory_nodes
    resources.get_worker_memory_nodes = lambda _: nodes(None)


def _share_ports():
    """Each of SGLang's nodes waits for the ports that only its first one binds to be free."""
    sys.modules["sglang.srt.utils.network"].wait_port_available = lambda *_, **__: True


def _stand_in_for_sglang():
    """Ray's actors load no plugin, so the tests' own cannot do this."""
    import torch

    from dsv41_moe.adapter.sglang import cpu

    cpu.install()
    torch.cuda.set_device = lambda _: None


after_import("dsv41_moe.adapter.status.ledger", _part_ledgers)
after_import("dsv41_moe.adapter.layer.life", _spoil_ids)
after_import("vllm.platforms.cpu", _give_ray_a_device)
after_import("sglang.srt.utils.network", _share_ports)
if _IN_RAY:
    after_import("torch", lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""))
    after_import("vllm.utils.cpu_resource_utils", _share_a_numa_node)
    after_import("sglang.srt.managers.scheduler", _stand_in_for_sglang)
