"""A server under mixed load: python -m tests.benchmarks.soak vllm|sglang [SECONDS].

It prints the errors, the memory as time passes, and last the time of a lone request's decode step.
"""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from dsv41_moe.adapter.cli.engines import driver
from tests.adapter import configs
from tests.adapter.server import shown_layers
from tests.adapter.sglang import server as sglang
from tests.adapter.vllm import server as vllm

CLIENTS, SAMPLES = 12, 10
GPU = torch.cuda.is_available()
LONGEST = 3000 if GPU else 20


def serve(name, folder):
    config = configs.GPT_OSS if GPU else configs.SMALL_GPT_OSS
    if name == "sglang":
        return sglang.serve(folder, config, "--enable-metrics", gpu=GPU, plugin=sglang.PROBE)
    flags = vllm.PROBE, *(vllm.NO_COMPILE if GPU else ())
    return vllm.serve(folder, config, *flags, gpu=GPU, VLLM_SERVER_DEV_MODE="1")


def memory(name, server):
    """In MiB: what torch holds on the device, and what the server's processes have resident."""
    if name == "sglang":
        state = server.request("/server_info")["internal_states"][0]
    else:
        state = vllm.ask_worker(server, "late_work")
    first = psutil.Process(server.process.pid)
    resident = sum(each.memory_info().rss for each in (first, *first.children(recursive=True)))
    return state["reserved"] >> 20, resident >> 20


def complete(engine, server, prompt, count, hang_up=False):
    """What went wrong, if anything did."""
    tokens = 0
    with server.open(*engine.completion(prompt, count, "shared")) as events:
        for line in (line for line in events if line.startswith(b"data: {")):
            tokens, error = engine.read_event(json.loads(line[6:]), tokens)
            if error or hang_up:
                return error
    return "" if tokens == count else f"{tokens} of {count} tokens"


def client(engine, server, deadline, seed):
    """Lengths are log-uniform. Some requests share a prefix, and some hang up."""
    chance, outcomes = random.Random(seed), []
    while time.monotonic() < deadline:
        length, count = int(LONGEST ** chance.random()), int((LONGEST // 10) ** chance.random())
        prompt = [7] * chance.choice((0, length // 2)) + chance.choices(range(3, 250), k=length)
        hang_up = chance.random() < 0.1
        outcomes.append(complete(engine, server, prompt[:length], count, hang_up=hang_up))
    return outcomes


def step_milliseconds(engine, server):
    def seconds(count):
        began = time.perf_counter()
        complete(engine, server, [3], count)
        return time.perf_counter() - began

    steps = LONGEST // 6
    return min(1000 * (seconds(steps + 2) - seconds(2)) / steps for _ in range(3))


def main(name, seconds="300"):
    engine, seconds = driver(name), int(seconds)
    with TemporaryDirectory() as folder, serve(name, Path(folder)) as server:
        assert server.started(), server.log.read_text()[-6000:]
        began = time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [
                pool.submit(client, engine, server, began + seconds, n) for n in range(CLIENTS)
            ]
            for sample in range(1, SAMPLES + 1):
                time.sleep(max(0, began + seconds * sample / SAMPLES - time.monotonic()))
                print(
                    f"{time.monotonic() - began:4.0f} s: device, resident MiB",
                    *memory(name, server),
                    flush=True,
                )
        outcomes = [outcome for each in clients for outcome in each.result()]
        errors, layers = list(filter(None, outcomes)), shown_layers(server)
        print(len(outcomes), "requests,", len(errors), "errors", *set(errors))
        print(
            "calls, rows, fault:",
            *((each["calls"], each["rows"], each["fault"]) for each in layers),
        )
        print(f"A decode step of {len(layers)} layers: {step_milliseconds(engine, server):.3f} ms")
    return bool(errors)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
