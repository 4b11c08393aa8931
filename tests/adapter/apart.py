"""Call a function that imports vLLM in another process, since vLLM reads the environment once."""

from pkgutil import resolve_name

from dsv41_moe.adapter.process import run_apart
from dsv41_moe.adapter.vllm.driver import Vllm


def _call(target, *args):
    return resolve_name(f"tests.adapter.vllm.{target}")(*args)


def in_vllm(target, *args, gpu=False, **variables):
    return run_apart(Vllm().environment(gpu=gpu) | variables, _call, target, *args)
