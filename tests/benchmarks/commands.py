"""Time each command that needs no GPU, on a small and a large input, and print a Markdown table.

python -m tests.benchmarks.commands [COMMAND]...

The commands that start an engine run once, on the CPU. The others take the median of five runs.
"""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.adapter import configs

COMMAND = Path(sys.executable).with_name("dsv41-moe")
STARTS_AN_ENGINE = ("demo", "pin", "gate", "diff")
HUGE = "--tp=8", "--spec-tokens=5"
MANY_GRAPHS = "--max-tokens=65536", "--max-requests=4096", "--graph-bs=1-4096"


def metrics(ranks, layers):
    lines = []
    for rank, layer in product(range(ranks), range(layers)):
        labels = f'rank="{rank}",layer="model.layers.{layer}.mlp.experts"'
        lines += [
            f'dsv41_moe_layer_converted{{{labels},precision="fp8",backend="hopper"}} 1.0',
            f"dsv41_moe_calls_total{{{labels}}} {9000 + rank}.0",
            f"dsv41_moe_rows_total{{{labels}}} {700_000 + 31 * rank}.0",
            f"dsv41_moe_fault{{{labels}}} 0.0",
        ]
    return "\n".join(lines) + "\n"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"


def cases(folder, address):
    """Each one's description, and its arguments."""

    def write(name, text):
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    text = configs.DEEPSEEK_V41["text_config"] | {"moe_intermediate_size": 2304}
    tiny = write("tiny/config.json", json.dumps(configs.SMALL_GPT_OSS | {"num_experts_per_tok": 4}))
    huge = write("huge/config.json", json.dumps(configs.DEEPSEEK_V41 | {"text_config": text}))
    tape = write("tape.json", json.dumps([3 + index % 251 for index in range(257)]))
    write("small/metrics", metrics(1, 2))
    write("large/metrics", metrics(64, 100))
    return [
        ("", ["--help"]),
        ("`--help`", ["bench", "--help"]),
        ("A tiny gpt-oss", ["plan", tiny]),
        ("DeepSeek V4.1, speculation, 4096 graph sizes", ["plan", huge, *HUGE, *MANY_GRAPHS]),
        ("A tiny gpt-oss", ["check", tiny]),
        ("DeepSeek V4.1 on 8 ranks", ["check", huge, HUGE[0]]),
        ("1 rank, 2 layers", ["status", f"{address}/small"]),
        ("64 ranks, 100 layers", ["status", f"{address}/large"]),
        ("", ["demo"]),
        ("2 ranks", ["pin", f"--out={folder}/pin.json"]),
        ("4 ranks", ["pin", f"--out={folder}/pin.json", "--tp=4"]),
        ("1 rank, 128 steps", ["gate"]),
        ("2 ranks, 256 steps", ["gate", "--tp=2", f"--tape={tape}"]),
        ("1 rank, position 5", ["diff"]),
        ("2 ranks, position 63", ["diff", "--tp=2", "--position=63"]),
    ]


def seconds(arguments):
    """By the clock, and on the CPU in the command's processes that were waited for."""
    reference = {"DSV41_MOE_BACKEND": "reference"} if arguments[0] in STARTS_AN_ENGINE else {}
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ended = subprocess.run(
        [COMMAND, *arguments], env=os.environ | reference, capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(f"{arguments} failed:\n{ended.stdout}{ended.stderr}")
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main(chosen):
    print("| Command | Input | Seconds | CPU seconds |\n| --- | --- | ---: | ---: |")
    with TemporaryDirectory() as folder, serving(folder) as address:
        for description, arguments in cases(Path(folder), address):
            name = arguments[0]
            if chosen and name not in chosen:
                continue
            runs = [seconds(arguments) for _ in range(1 if name in STARTS_AN_ENGINE else 5)]
            wall, cpu = map(median, zip(*runs, strict=True))
            busy = "" if name in STARTS_AN_ENGINE else f"{cpu:.2f}"  # an engine's ranks are killed
            print(f"| `{name}` | {description} | {wall:.2f} | {busy} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
