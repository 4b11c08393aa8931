"""A whole real engine, against transformers on the same weights."""

import pytest
import torch

from tests.adapter.cli.command import run


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from dsv41_moe.adapter.demo.tiny import write_tiny

    return write_tiny(tmp_path_factory.mktemp("tiny"))


def test_the_demo_gives_transformers_tokens_and_names_its_backend(engine, device, tiny):
    result = run(
        "demo",
        f"--engine={engine.name}",
        DSV41_MOE_BACKEND="reference" if device == "cpu" else "auto",
    )
    print(result.stdout)
    assert result.exit_code == 0, result.output
    assert f"{engine.name + ':':<14}{tiny.expected_tokens}" in result.stdout
    assert "2 of 2 expert layers converted" in result.stdout
    assert f"backend {'reference' if device == 'cpu' else 'hopper'}" in result.stdout
    assert ("slow reference backend" in result.stderr) == (device == "cpu")


@pytest.mark.vllm
def test_the_demos_tokens_depend_on_the_experts(tiny, tmp_path, monkeypatch):
    from dsv41_moe.adapter.demo import model
    from dsv41_moe.adapter.demo import tiny as module

    def without_experts(network, _, count):
        for layer in network.model.layers:
            layer.mlp.experts.down_proj.zero_()
        return model.greedy(network, torch.tensor([tiny.prompt]), count)[0], torch.ones(1)

    monkeypatch.setattr(module, "greedy", without_experts)
    assert module.write_tiny(tmp_path).expected_tokens != tiny.expected_tokens
