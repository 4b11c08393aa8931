"""The ways into the patch, taken in a given order, and what each leaves behind."""

from sglang.srt.layers.moe.moe_runner.base import FusedOpPool
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.plugins import load_plugins

from dsv41_moe.adapter.engine import LayerShape
from dsv41_moe.adapter.sglang import standalone
from dsv41_moe.kernels.refusal import Refusal
from tests.adapter.sglang.ranks import as_rank


def _take(way):
    if way == "entry point":
        return load_plugins()
    if way == "pool":
        return FusedOpPool.get_fused_func("none", "flashinfer_mxfp4").__name__
    arguments = {"quant_config": None} if way == "bf16" else {}
    shape = LayerShape("plain" if way == "bf16" else way, 4, 64, 64, 2)
    return type(standalone.build("experts", shape, **arguments).quant_method).__name__


def take(*ways):
    """For each way, its refusal or what it found, and whether the choice of methods is hooked."""
    stock, results = Fp8Config.get_quant_method, []
    with as_rank():
        for way in ways:
            try:
                outcome = _take(way)
            except Refusal as refusal:
                outcome = refusal
            results.append((outcome, Fp8Config.get_quant_method is not stock))
    return results
