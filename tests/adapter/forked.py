"""Engines on the CPU fork from a process that has their libraries, which are most of an import.

The engine and the plugin are imported afresh in each fork, under that fork's own environment.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from dsv41_moe.adapter import process


def _enter(inherited, enter, *arguments):
    os.environ.clear()
    os.environ.update(inherited)
    enter(*arguments)


def _pool(count, spawn, enter, arguments):
    if arguments[0].get("TRITON_INTERPRET") != "1":
        return ProcessPoolExecutor(count, spawn, enter, arguments)
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["tests.adapter.libraries"])
    return ProcessPoolExecutor(count, server, _enter, (dict(os.environ), enter, *arguments))


def install():
    process.ProcessPoolExecutor = _pool
