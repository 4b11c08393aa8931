"""A trained model on the tuned kernels. The first run downloads it."""

import math
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import pytest
import torch

from dsv41_moe.adapter.process import ProcessFailed, run_apart
from tests.adapter.cli.command import run_json

pytestmark = pytest.mark.gpu

TOKENS = 2000
PROSE = " ".join(f"{topics['objects']} {topics['execmodel']}".split())
"""From the Python language reference, which ships with Python."""
MARGINS = {"bf16": 0.005, "fp8": 0.02}


def test_the_trained_demo_continues_its_text(engine):
    result = run_json("demo", "--trained", f"--engine={engine.name}")
    print(result)
    assert result["ok"], result
    assert result["text"].startswith(" Wednesday, Thursday, Friday")
    assert (result["backend"], result["layers_converted"]) == ("hopper", 24)


def perplexity(generation):
    return math.exp(-sum(generation.prompt_logprobs) / TOKENS)


def test_perplexity_is_that_of_the_same_weights_dequantised(engine):
    from transformers import AutoTokenizer

    from dsv41_moe.adapter.demo import granite

    folder = granite.fetch()
    prompt = AutoTokenizer.from_pretrained(folder).encode(PROSE)[: TOKENS + 1]
    assert len(prompt) == TOKENS + 1

    def score(**variables):
        environment = engine.environment(gpu=True) | variables
        return threads.submit(run_apart, environment, engine.generate, folder, prompt, 1)

    with ThreadPoolExecutor() as threads, torch.no_grad():
        ours = {precision: score(DSV41_MOE_PRECISION=precision) for precision in MARGINS}
        stock = score(DSV41_MOE="0")
        ids = torch.tensor([prompt], device="cuda")
        logits = granite.dequantized(folder).cuda()(ids[:, :-1]).logits
        wanted = float(torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]).exp())
    print(f"dequantised, float32: {wanted:.4f}")
    try:
        print(f"{engine.name}'s own kernels: {perplexity(stock.result()):.4f}")
    except ProcessFailed as error:  # reported for comparison, and not under test
        print(f"{engine.name}'s own kernels do not serve it: {error}")
    for precision, future in ours.items():
        print(f"ours, {precision}: {perplexity(future.result()):.4f}")
    for precision, future in ours.items():
        (report,) = future.result().ranks
        layers = [(layer.backend, layer.precision) for layer in report.converted]
        assert layers == [("hopper", precision)] * 24
        assert perplexity(future.result()) == pytest.approx(wanted, rel=MARGINS[precision])
