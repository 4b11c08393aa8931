"""The two ways in: vLLM's entry point, and the start-up hook for processes that skip it.

vLLM swallows an error in importing a plugin, and then runs without it. So this module imports
nothing that can fail, and all else is imported inside the calls, whose errors stop the server.
"""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsv41_moe.adapter.drift.startup import Startup


def register() -> None:
    """Check vLLM and patch it now, unless DSV41_MOE=0."""
    from _dsv41_moe_boot import is_off

    if not is_off():
        watch().patch()


@cache
def watch() -> "Startup":
    """Check vLLM and patch it no later than when it builds an expert layer."""
    from dsv41_moe.adapter.drift.startup import Startup
    from dsv41_moe.adapter.vllm.formats import holds_mxfp4
    from dsv41_moe.adapter.vllm.target import VLLM

    return Startup(VLLM, holds_mxfp4)
