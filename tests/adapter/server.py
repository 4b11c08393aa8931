"""An engine's server in a process group of its own, on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

START_SECONDS = 1200
ROOT = Path(__file__).parents[2]


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def request(self, path, body=None, **headers):
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self.port}{path}"
        request = Request(url, data, {"Content-Type": "application/json", **headers})
        with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
            return json.loads(response.read() or "null")

    def started(self):
        """Wait until it is healthy or has ended."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.request("/health")
                return True
            time.sleep(0.5)
        return False


@contextmanager
def launch(folder, config, arguments, variables):
    """`arguments` are a module and its flags."""
    (folder / "config.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
    environment = os.environ | variables
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, cwd=ROOT, process_group=0
        )
    try:
        yield Server(process, port, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
