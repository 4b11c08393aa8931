"""An engine's server on a model that has only a config, and what any such server must do."""

import json
import os
import re
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError

import msgspec
import pytest

from dsv41_moe.adapter import server as servers
from dsv41_moe.adapter.gates.drill import comes_true
from dsv41_moe.adapter.status.ledger import FAULT, Address, Ledger
from tests.adapter.cli.command import run_json
from tests.paths import ROOT

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def launch(folder, config, arguments, variables):
    """`arguments` are a module and its flags."""
    (folder / "config.json").write_text(json.dumps(config))
    path = [variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH"), ROOT]
    variables = OFFLINE | variables | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}
    return servers.launch(list(map(str, arguments)), variables, folder / "server.log")


def shown_layers(server):
    (rank,) = run_json("status", server.url)["ranks"]
    return rank["layers"]


def _ends_on(server, request):
    """No step set this word. A front end can fail a request before the engine starts one for it."""
    with suppress(OSError, HTTPException):
        request()
    return server.process.poll() is not None


def assert_stops_on_a_fault(server, address, request):
    """With nothing to hold it, and a client that does not stream."""
    Ledger.open(msgspec.convert(address, Address)).words[FAULT] = 1 * 256 + 1
    with pytest.raises(HTTPError) as failure:
        request()
    assert failure.value.code == 500
    assert re.search(rb"fault 1 on rank 0 in layer \S*model\.layers\.1\.", failure.value.read())
    assert not server.healthy()
    assert comes_true(lambda: _ends_on(server, request))
    assert server.process.returncode != 0
