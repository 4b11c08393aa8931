"""Each engine's real layer gives the bits of the bare kernels, and so of the other engine's."""

import hashlib

import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.engine import LayerShape, Rank
from dsv41_moe.adapter.process import run_apart
from dsv41_moe.adapter.settings import read_settings
from dsv41_moe.kernels.moe import Activation, Experts

SHAPES = {"cpu": LayerShape("deepseek", 8, 256, 288, 6), "cuda": workload.SHAPES["v41-tp4"]}
ROWS = {"cpu": (1, 70), "cuda": (1, 6, 97, 1024, 4099)}


def _digest(outputs):
    return hashlib.sha256(torch.cat(outputs).cpu().view(torch.uint8).numpy()).hexdigest()


def _digests(engine, device, folder):
    shape = SHAPES[device]
    calls = [workload.make_calls(shape, rows, device)[0] for rows in ROWS[device]]
    with engine.single_layers(2048, Rank(folder)):
        weights = workload.make_weights(shape, device)
        layer = engine.load_layer(shape, weights, read_settings())
        bare = Experts.from_mxfp4(*weights[:4], top_k=6, activation=Activation(10.0))
        theirs = [layer.bind(call)().clone() for call in calls]
        return _digest(theirs), _digest([bare(*call[:3]) for call in calls])


def test_a_deepseek_layer(engine, device, tmp_path):
    environment = engine.environment(gpu=device == "cuda")
    layer, bare = run_apart(environment, _digests, engine, device, tmp_path)
    print(engine.name, layer)
    assert layer == bare
