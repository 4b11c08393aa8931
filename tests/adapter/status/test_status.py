"""From the ledgers to Prometheus's text, and from there to `dsv41-moe status`."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from dsv41_moe.adapter.status import Board, scrape
from dsv41_moe.adapter.status.ledger import FAULT, Ledger, counters_at
from dsv41_moe.adapter.status.metrics import Collector
from tests.adapter.cli.command import run, run_json
from tests.adapter.status.reports import report

REASON = 'a "quoted" [bold]reason\\\n\x1b[2J'


@pytest.fixture
def served():
    """A server's ledgers, and its address. Its `body` can be put in place of the metrics."""
    collector, registry, ledgers = (
        Collector(),
        CollectorRegistry(),
        [Ledger.create(), Ledger.create()],
    )
    collector.board = Board([report(n, each, reason=REASON) for n, each in enumerate(ledgers)])
    registry.register(collector)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(server.body or generate_latest(registry))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.ledgers, server.at = None, ledgers, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("typed", ["{}", " 'http://{}/' ", "HTTP://{}/v1", "http://{}/metrics/"])
def test_each_ranks_layers_with_their_counts_and_reasons(served, typed):
    served.ledgers[1].words[counters_at(1).start] = 7
    served.ledgers[1].words[counters_at(1).start + 1] = 2**40
    answer = run_json("status", typed.format(served.at))
    assert answer["ok"]
    assert [(rank["layers_converted"], rank["layers_declined"]) for rank in answer["ranks"]] == [
        (3, 1)
    ] * 2
    assert [
        (each["name"], each["calls"], each["rows"], each["reason"])
        for each in answer["ranks"][1]["layers"]
    ] == [
        ("draft:layers.2", 0, 0, None),
        ("draft:layers.10", 0, 0, REASON),
        ("layers.2", 0, 0, None),
        ("layers.10", 7, 2**40, None),
    ]


def test_a_fault_fails_and_the_table_has_a_servers_text_as_text(served):
    served.ledgers[1].words[FAULT] = 1 * 256 + 1
    served.ledgers[1].words[counters_at(0).start + 1] = 9
    result = run("status", served.at)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert [row[1:] for row in rows if row[:1] == ["layers.2"]] == [
        ["0-1", "hopper,", "fp8", "0", "0-9"]
    ]
    assert "layers.10 on rank 1 met fault 1: an id names no expert." in result.stdout
    assert 'ranks 0-1 is left to the engine: a "quoted" [bold]reason\\[2J' in result.stdout
    assert "Ranks 0-1: 3 of 4 expert layers converted" in result.stdout
    assert "FAILED: a layer met a fault" in result.stdout


def test_a_server_with_no_layer_of_ours_fails(served):
    served.body = b'dsv41_moe_layer_declined{rank="0",layer="a",reason="b"} 1\n'
    assert "FAILED: no layer is ours" in run("status", served.at).stdout
    served.body = b"vllm:generation_tokens_total 5\n"
    assert "runs on the engine's own kernels" in run_json("status", served.at)["error"]


def test_a_server_that_does_not_listen_yet_may_be_loading():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        assert "still loading" in run_json("status", f"127.0.0.1:{bound.getsockname()[1]}")["error"]


def test_this_host_is_not_reached_through_a_proxy(served):
    proxy = f"http://{served.at}"  # which would answer a whole URL with 404
    assert run_json("status", served.at, http_proxy=proxy, no_proxy="")["ok"]


@pytest.mark.parametrize(
    ("typed", "body", "found"),
    [
        ("{}/elsewhere", None, "--enable-metrics"),
        ("{}", b"<html>", "nor any of vLLM's or SGLang's"),
        ("{}", b'dsv41_moe_calls_total{layer="a"} 1\n', "cannot be read"),
        ("{}", b'dsv41_moe_calls_total{rank="0",layer="a"} +Inf\n', "cannot be read"),
        ("{}", b"\xff\xfe", "cannot be read"),
        ("{}", b"#" * (2 << 20), "larger than 1 MiB"),
        ("ftp://{}", None, "an http or https address"),
        ("127.0.0.1:port", None, "an http or https address"),
        ("", None, "an http or https address"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_a_servers_metrics_is_refused(served, monkeypatch, typed, body, found):
    monkeypatch.setattr(scrape, "MAX_BYTES", 1 << 20)
    served.body = body
    assert found in run_json("status", typed.format(served.at))["error"]
