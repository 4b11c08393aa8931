"""An engine's own server, on the loopback interface."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from dsv41_moe.adapter.process import python

START_SECONDS = 3600
_ANSWER_SECONDS = 600


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    """An engine's keyword arguments, as its command line takes them."""
    flags = []
    for name, value in arguments.items():
        flag = "--" + name.replace("_", "-")
        text = json.dumps(value) if isinstance(value, dict) else value
        flags.append(flag if value is True else f"{flag}={text}")
    return flags


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log

    def open(self, path: str, body: object = None, **headers: str) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json", **headers})
        response: HTTPResponse = build_opener(ProxyHandler({})).open(request, None, _ANSWER_SECONDS)
        return response

    def request(self, path: str, body: object = None, **headers: str) -> Any:
        with self.open(path, body, **headers) as response:
            return json.loads(response.read() or "null")

    def healthy(self) -> bool:
        try:
            self.request("/health")
        except (OSError, HTTPException):
            return False
        return True

    def started(self) -> bool:
        """Wait until it is healthy or has ended."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.healthy():
                return True
            time.sleep(0.2)
        return False


@contextmanager
def launch(command: Sequence[str], variables: Mapping[str, str], log: Path) -> Iterator[Server]:
    """`command` is a module and its flags."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with python(["-m", *command, "--host=127.0.0.1", f"--port={port}"], variables, log) as process:
        yield Server(process, port, log)
