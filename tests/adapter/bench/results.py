"""Results of `bench`, for what shows them."""

from dsv41_moe.adapter.bench.floor import Ceilings
from dsv41_moe.adapter.bench.model import ModelResult, Routes, Step
from dsv41_moe.adapter.bench.race import Arm, Point, ShapeResult
from dsv41_moe.adapter.bench.run import BenchResult
from dsv41_moe.adapter.tuning.race import Heat

_OURS = Arm(20.0, 0.046, 55.0)
_ARMS = {"ours": _OURS, "stock": Arm(30.0, 0.044, 210.0), "humming": Arm(25.0, 0.045, 190.0)}
_HEAT = Heat(96, "t16", "t32", 1.04, {"t16": 20.0, "t32": 19.23})
_POINTS = [
    Point("skewed", 96, 10.0, 0.5, 1.5, "humming", 1.25, _ARMS, 0.1, "t16", _HEAT),
    Point("skewed", 384, 15.0, 0.75, None, None, None, {"ours": _OURS}, 0.2, "t32", None),
]
_KERNELS = {"stock": "Humming", "humming": "Humming, FP8 per token"}
_MISSING = {"marlin": "RuntimeError: no kernel image\nThe full log is a.log"}
_SHAPE = ShapeResult("v41-tp4", "fp8", _KERNELS, _MISSING, 1.004, Ceilings(1, 1, 1), _POINTS)
_MACHINE = "H100", {"vllm": "0.36.0"}
_STEPS = [
    Step("decode", 16, 16, {"ours": 3.2, "stock": 4.0}, 1.25),
    Step("prefill", 2, 8000, {"ours": 60.0, "stock": 90.0}, 1.5, {"ours": 50.0, "stock": 80.0}),
]

LAYERS = BenchResult(True, *_MACHINE, 1.5, 1.25, [_SHAPE], {})
MODEL = ModelResult(True, *_MACHINE, "v41", True, "summary", "Humming", 99, Routes(20, 1), _STEPS)
