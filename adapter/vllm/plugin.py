"""The entry point that vLLM calls in each of its processes.

vLLM swallows an error in importing a plugin, and then runs without it. So this module imports
nothing that can fail, and all else is imported inside the call, whose errors stop the server.
"""

from functools import cache


def register() -> None:
    """Patch vLLM, unless DSV41_MOE=0."""
    from dsv41_moe.adapter.settings import enabled, read_settings

    if enabled():
        _patch()
        read_settings()


@cache
def _patch() -> None:
    from dsv41_moe.adapter.layer import Runtime
    from dsv41_moe.adapter.settings import read_settings
    from dsv41_moe.adapter.vllm.patch import Patch

    # vLLM calls a plugin once even if it raises. Read late, a bad setting also stops a second try.
    Patch(cache(lambda: Runtime(read_settings()))).apply()
