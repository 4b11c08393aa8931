"""The two ways in: SGLang's entry point, and the start-up hook for processes that skip it.

SGLang logs any Exception of a plugin's, and then runs without it. So this module imports nothing
that can fail, and the entry point ends the process when it has to stop it.
"""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsv41_moe.adapter.drift.startup import Startup


def register() -> None:
    """Check SGLang now, unless DSV41_MOE=0.

    The patch waits for an expert layer. Plugins load before SGLang has read its arguments, which
    set variables that its modules read on import.
    """
    from _dsv41_moe_boot import broken, is_off

    if is_off():
        return
    try:
        watch().check()
    except Exception as error:
        refused = type(error).__name__ == "Refusal"  # whose import may be what failed
        raise SystemExit(str(error) if refused else broken("sglang", error)) from error


@cache
def watch() -> "Startup":
    """Check SGLang and patch it ahead of its first expert layer, or its first use of the pool."""
    from dsv41_moe.adapter.drift.startup import Startup
    from dsv41_moe.adapter.sglang import formats
    from dsv41_moe.adapter.sglang.target import LAYER, POOL, QUANTIZATION, RUNNER, SGLANG

    startup = Startup(SGLANG, formats.holds_mxfp4)
    startup.guard(LAYER, "FusedMoE.__init__", formats.builds_mxfp4)
    startup.guard(POOL, "FusedOpPool.get_fused_func", formats.is_mxfp4_entry)
    # SGLang fails with no reason at the first dense layer that is given to this method.
    startup.guard(f"{QUANTIZATION}.mxfp4", "Mxfp4Config.get_quant_method", lambda *_, **__: False)
    # A model with no expert layer is audited too.
    audit = "ModelRunner.maybe_precompile_model_kernels_after_loading"
    startup.guard(RUNNER, audit, lambda _: False)
    return startup
