"""An engine's own launches for several nodes, as pretended hosts on the loopback interface."""

import socket
import tempfile
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from dsv41_moe.adapter import server as servers
from dsv41_moe.adapter.cli.engines import driver
from dsv41_moe.adapter.server import as_flags
from dsv41_moe.adapter.sglang import driver as sglang
from dsv41_moe.adapter.vllm import driver as vllm
from tests.adapter.server import OFFLINE
from tests.adapter.sglang.server import plugin_folder
from tests.paths import ROOT, python_path

_TOKENS = 64


class Layout(NamedTuple):
    engine: str
    flags: str
    """Of every node. `{port}` is a free one."""
    nodes: tuple[str, ...]
    """Each node's own flags."""
    layers: list[list[int]]
    """Of each rank."""
    ray: bool = False


def _command(engine, model):
    if engine == "vllm":
        arguments = vllm.engine_arguments(_TOKENS, gpu=False, graphs=False)
        return ["vllm.entrypoints.cli.main", "serve", str(model), *as_flags(arguments)]
    arguments = sglang.engine_arguments(_TOKENS, gpu=False, graphs=False) | {
        "model_path": model,
        "max_running_requests": 2,
        "enable_metrics": True,
        "skip_server_warmup": True,
    }
    return ["sglang.launch_server", *as_flags(arguments)]


@contextmanager
def launch(layout, model, folder, last_node=None):
    """Each node's server. `last_node` has variables for that one alone."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = driver(layout.engine).environment(gpu=False) | {
        "PYTHONPATH": python_path(plugin_folder(folder), behind=ROOT),
        "PRETEND_FAULT": str(folder / "fault"),
        **OFFLINE,
    }
    with ExitStack() as stack:
        command = _command(layout.engine, model)
        if layout.ray:  # whose sockets' paths must be short
            command[:0] = "tests.adapter.hosts.on_ray", stack.enter_context(_short_folder())
        nodes = []
        for index, own in enumerate(layout.nodes):
            flags = f"{layout.flags} {own}".format(port=port).split()
            here = variables | {"PRETEND_HOST": f"node {index}"}
            here |= last_node if last_node and index == len(layout.nodes) - 1 else {}
            log = folder / f"node-{index}.log"
            nodes.append(stack.enter_context(servers.launch([*command, *flags], here, log)))
        yield nodes


def _short_folder():
    return tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
