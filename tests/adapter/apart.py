"""Call a function that imports vLLM in another process, since vLLM reads the environment once."""

import os
import sys
from pkgutil import resolve_name

from dsv41_moe.adapter.process import run_apart
from dsv41_moe.adapter.vllm.driver import Vllm


def _call(source, target, *args):
    if source:
        sys.path.insert(0, str(source))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the processes that vLLM starts
    return resolve_name(f"tests.adapter.vllm.{target}")(*args)


def in_vllm(target, *args, gpu=False, source=None, **variables):
    """`source` is a folder that holds a vLLM to use in place of the installed one."""
    return run_apart(Vllm().environment(gpu=gpu) | variables, _call, source, target, *args)
