"""Call a function that imports an engine in another process, as it reads the environment once."""

import os
import sys
from functools import partial
from pkgutil import resolve_name

from dsv41_moe.adapter.cli.engines import driver
from dsv41_moe.adapter.process import run_apart


def _call(source, target, *args):
    if source:
        sys.path.insert(0, str(source))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the processes that it starts
    return resolve_name(target)(*args)


def in_engine(name, target, *args, gpu=False, source=None, **variables):
    """`source` is a folder that holds an engine to use in place of the installed one."""
    environment = driver(name).environment(gpu=gpu) | variables
    return run_apart(environment, _call, source, f"tests.adapter.{name}.{target}", *args)


in_vllm, in_sglang = partial(in_engine, "vllm"), partial(in_engine, "sglang")
