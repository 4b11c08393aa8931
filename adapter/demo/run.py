"""Serve the demo model and check the answer."""

from collections.abc import Callable

import msgspec

from dsv41_moe.adapter.engine import Engine, has_gpu, require_served
from dsv41_moe.adapter.process import run_apart, scratch_folder
from dsv41_moe.adapter.settings import Settings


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
    require_served(engine.target, settings, progress)
    environment = engine.environment(gpu=has_gpu(settings))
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
        progress(f"Serving it in {engine.target.title}, which takes about a minute to start")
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
