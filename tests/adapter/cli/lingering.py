"""The command line with one more command, whose engine makes a mess and never ends."""

import os
import subprocess
import tempfile
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from dsv41_moe.adapter.cli import options
from dsv41_moe.adapter.cli.app import app
from dsv41_moe.adapter.files import write_json
from dsv41_moe.adapter.process import kept_on_failure, python


@app.command()
def linger(report: Path, as_json: options.Json = False):
    with kept_on_failure() as log, python(["-m", __spec__.name], {"REPORT": str(report)}, log):
        time.sleep(60)


def _engine(report):
    queue, rank = SharedMemory(create=True, size=1), subprocess.Popen(["sleep", "60"])
    tempfile.mkdtemp()
    paths = f"/dev/shm/{queue.name}", f"/proc/{os.getpid()}/exe", f"/proc/{rank.pid}/exe"
    write_json(report, paths)
    time.sleep(60)


if __name__ == "__main__":
    _engine(Path(os.environ["REPORT"])) if "REPORT" in os.environ else app()
