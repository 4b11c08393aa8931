"""A real server with a probe in each rank, and the requests that it is walked through."""

import json
import re
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from urllib.error import HTTPError

from dsv41_moe.adapter.engine import Engine, Serving
from dsv41_moe.adapter.probe import records
from dsv41_moe.adapter.probe.agent import Probe
from dsv41_moe.adapter.probe.records import Order, Walk
from dsv41_moe.adapter.process import failed, kept_on_failure, last_words
from dsv41_moe.adapter.server import START_SECONDS, Server, launch
from dsv41_moe.adapter.status import Board
from dsv41_moe.kernels.refusal import Refusal

_REFUSAL = re.compile(
    r"dsv41-moe refuses: (.*)\.\n.*  Required: (.*)\.\n.*  Remedy: (.*?)\.(?=\. |\W*$)",
    re.MULTILINE,
)
"""In an engine's log, where a sentence of the engine's may follow it."""


class Reply(NamedTuple):
    tokens: int
    """How many reached the client."""
    error: str = ""


class Session:
    def __init__(self, engine: Engine, server: Server, links: list[Connection]) -> None:
        self.engine, self.server, self._links = engine, server, links
        self.complete([0], 1)
        self.layouts = self.ask(Probe.layout)
        self.board = Board(self.ask(Probe.reports)[0])

    def ask[Answer](self, function: Callable[..., Answer], *arguments: Any) -> list[Answer]:
        """Each rank's result of a function of its probe."""
        return self.ask_each(function, [arguments] * len(self._links))

    def ask_each[Answer](self, function: Callable[..., Answer], each: list[Any]) -> list[Answer]:
        for link, arguments in zip(self._links, each, strict=True):
            records.send(link, (function, arguments))
        answers = [records.receive(link) for link in self._links]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def stream(self, prompt: list[int], count: int, salt: str) -> Reply:
        """Requests with one `salt` may share what the engine has cached."""
        reply = Reply(0)
        try:
            with self.server.open(*self.engine.completion(prompt, count, salt)) as events:
                for line in events:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        reply = Reply(*self.engine.read_event(event, reply.tokens))
        except HTTPError as error:
            return Reply(0, error.read().decode())
        except (OSError, HTTPException) as error:
            return reply._replace(error=reply.error or repr(error))
        return reply

    def complete(self, prompt: list[int], count: int) -> None:
        reply = self.stream(prompt, count, uuid.uuid4().hex)
        if reply != Reply(count):
            raise RuntimeError(f"a request got {reply.tokens} of {count} tokens: {reply.error}")

    def walk(self, prompt: list[int], answers: list[int]) -> list[Walk]:
        """Each rank's record of a request that is made to give these tokens."""
        vocabulary, largest = self.layouts[0].vocabulary, max(prompt + answers)
        if largest >= vocabulary:
            required = f"ids below the model's {vocabulary}"
            raise Refusal(f"the tape has the token {largest}", required, "correct --tape")
        self.ask(Probe.begin, Order(answers))
        self.complete(prompt, len(answers))
        return self.ask(Probe.finish)

    def calls(self, since: list[dict[str, int]] | None = None) -> list[dict[str, int]]:
        """By rank and layer, as the devices have counted them."""
        return [
            {
                layer.name: self.board.ledgers[rank].counts(layer.tag)[0]
                - (since[rank][layer.name] if since else 0)
                for layer in report.converted()
            }
            for rank, report in self.board.reports.items()
        ]


def _links(listener: socket.socket, stack: ExitStack) -> list[Connection]:
    """Every probe has connected by the time that the server is healthy."""
    links = {}
    listener.setblocking(False)
    try:
        while True:
            link = stack.enter_context(Connection(listener.accept()[0].detach()))
            links[records.receive(link)] = link
    except BlockingIOError:
        return [links[rank] for rank in sorted(links)]


@contextmanager
def open_session(
    engine: Engine, serving: Serving, variables: Mapping[str, str], progress: Callable[[str], None]
) -> Iterator[Session]:
    """The server's log is kept only if something raises."""
    with ExitStack() as stack:
        log = stack.enter_context(kept_on_failure())
        address = str(log.with_name("probes"))
        listener = stack.enter_context(
            socket.create_server(address, family=socket.AF_UNIX, backlog=serving.ranks)
        )
        environment = engine.environment(gpu=serving.gpu) | {records.SOCKET_VARIABLE: address}
        command = engine.probed_server(serving)
        server = stack.enter_context(launch(command, {**environment, **variables}, log))
        title = f"{engine.target.title}'s server"
        progress(f"Starting {title}, which takes a minute or more\n  its log is {log}")
        if not server.started():
            if refused := _REFUSAL.search(log.read_text(errors="replace")):
                raise Refusal(*refused.groups())
            if (status := server.process.poll()) is None:
                raise failed(f"{title} was not healthy after {START_SECONDS} s", log)
            raise failed(f"{title} {last_words(status, log)}", log)
        yield Session(engine, server, _links(listener, stack))
