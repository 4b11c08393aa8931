"""Serve the demo model and check the answer."""

from collections.abc import Callable

import msgspec

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.engine import Engine, has_gpu
from dsv41_moe.adapter.process import run_apart, scratch_folder
from dsv41_moe.adapter.settings import SWITCH, Settings, enabled
from dsv41_moe.kernels.moe import Refusal


class DemoResult(msgspec.Struct, frozen=True, omit_defaults=True):
    ok: bool
    engine: str
    backend: str
    tokens: list[int]
    expected_tokens: list[int]
    layers_converted: int
    layers_total: int
    summary: str
    """The line that the engine logged."""
    prompt: str | None = None
    text: str | None = None


def run_demo(
    engine: Engine, settings: Settings, *, trained: bool, progress: Callable[[str], None]
) -> DemoResult:
    """On our kernels if there is a GPU for them, and otherwise on the reference backend."""
    if not enabled():
        raise Refusal(f"{SWITCH} turns the plugin off", "the plugin on, to show it", "unset it")
    gpu = has_gpu(settings)
    environment = engine.environment(gpu=gpu)
    Inspection(engine.target, settings).verify()  # an engine's workers would only log a refusal
    if not gpu:
        why = (
            f"{SWITCH}_BACKEND is set"
            if settings.backend == "reference"
            else "No GPU for our kernels here"
        )
        progress(f"{why}: using the slow reference backend on the CPU, not the tuned kernels")
    with scratch_folder() as folder:
        # transformers comes with the engine, whose presence is now known.
        if trained:
            from dsv41_moe.adapter.demo import granite

            progress(f"Preparing {granite.REPOSITORY} in MXFP4 (a 2.7 GB download, once)")
            model = granite.trained()
        else:
            from dsv41_moe.adapter.demo import tiny

            progress("Writing a tiny MXFP4 model")
            model = tiny.write_tiny(folder)
        progress(f"Serving it in {engine.name}, which takes about a minute to start")
        count = len(model.expected_tokens)
        generation = run_apart(environment, engine.generate, model.folder, model.prompt, count)
    (report,) = generation.ranks
    converted = len(report.converted)
    return DemoResult(
        ok=generation.tokens == model.expected_tokens and converted == report.layers_total,
        engine=engine.name,
        backend=report.backend,
        tokens=generation.tokens,
        expected_tokens=model.expected_tokens,
        layers_converted=converted,
        layers_total=report.layers_total,
        summary=report.summary(),
        prompt=model.detokenize(model.prompt) if model.detokenize else None,
        text=model.detokenize(generation.tokens) if model.detokenize else None,
    )
