"""What `--engine` stands for."""

from enum import StrEnum
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dsv41_moe.adapter.planning.launch import Launch

if TYPE_CHECKING:
    from dsv41_moe.adapter.engine import Engine
    from dsv41_moe.adapter.preflight.plan import Deployment


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


def _is_sglang(name: EngineName | None) -> bool:
    """With no name, the engine is the first that is installed, or else vLLM."""
    return (name or next(filter(find_spec, EngineName), None)) == EngineName.SGLANG


def driver(name: EngineName | None) -> "Engine":
    from dsv41_moe.adapter.sglang.driver import Sglang
    from dsv41_moe.adapter.vllm.driver import Vllm

    return Sglang() if _is_sglang(name) else Vllm()


def deployment(name: EngineName | None, model: str, launch: Launch) -> "Deployment":
    from dsv41_moe.adapter.preflight.plan import Deployment
    from dsv41_moe.adapter.sglang import defaults as sglang
    from dsv41_moe.adapter.vllm import defaults as vllm

    return Deployment(model, (sglang if _is_sglang(name) else vllm).DEFAULTS, launch)


def default_address(name: EngineName | None) -> str:
    return f"127.0.0.1:{30000 if _is_sglang(name) else 8000}"
