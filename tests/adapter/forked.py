"""Engines on the CPU fork from a process that has their libraries, which are most of an import.

The engine and the plugin are imported afresh in each fork, under that fork's own environment.
"""

import multiprocessing
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from dsv41_moe.adapter import process


def _answer(environment, folder, log):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    process._answer(folder)


@contextmanager
def _forked(folder, variables, log):
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["tests.adapter.libraries"])
    fork = server.Process(target=_answer, args=({**os.environ, **variables}, folder, log))
    with process._warded() as (_, ward):
        fork.start()
        ward(fork.pid)
        yield SimpleNamespace(poll=lambda: fork.exitcode)


def _answering(fresh, folder, variables, log):
    return (_forked if variables.get("TRITON_INTERPRET") == "1" else fresh)(folder, variables, log)


def install():
    process._answering = partial(_answering, process._answering)
