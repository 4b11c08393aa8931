"""Checkpoints in real formats, through vLLM's own loaders, against float64 and against `plan`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapter import sources
from tests.adapter.apart import in_vllm
from tests.adapter.cli.command import run_json
from tests.adapter.vllm.checkpoints import CASES, UNSERVED

pytestmark = pytest.mark.vllm

# Wider than the kernels' own: the limits are hit often, and the block rounds after our kernels.
BOUNDS = {"fp8": 0.08, "bf16": 0.008}
IN_FP8 = {"deepseek-v4-pro", "compressed-tensors-a8", "quark-gpt-oss", "online-a8"}
WHOLE_EXPERTS = ("kimi-k3", "compressed-tensors", "quark", "online")
RELOADED = [
    (name, mode)
    for name in ("compressed-tensors-a8", "quark", "online")
    for mode in ("direct", "layerwise")
]
RELOADED.append(("quark-gpt-oss", "direct"))
REFUSALS = {
    ("compressed-tensors", "scale"): "the up scales of 1 of its 8 experts, from expert 5",
    ("quark", "scale"): "the up scales of 1 of its 8 experts, from expert 5",
    ("online", "up"): "the up scales of 1 of its 4 experts, from expert 2",
    ("online-gpt-oss", "tp"): "it is gpt-oss, in the format online",
    ("packed-gpt-oss", "tp"): "it is gpt-oss, in the format compressed-tensors",
    ("quark-gpt-oss", "ep"): "cannot deal out whole experts",
    ("quark-gpt-oss", "layerwise"): "cannot fill a layerwise update",
    ("split-groups", "tp"): "2 ranks get 48 of",
}
DRIFTED = ("mimo", "compressed-tensors-a4", "inc", "quark", "online", "online-direct")
OLDER = min(sources.RELEASES)
DIFFER_IN_OLDER = [name for name in CASES if name.startswith(("compressed", "inc", "quark"))]
DIFFER_IN_OLDER.append("online")


def _run(folder, ranks, attempts, **options):
    def run(index):
        arguments = folder, index, ranks, attempts
        return in_vllm("blocks:run_checkpoints", *arguments, DSV41_MOE="0", **options)

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    kinds = {"tp": CASES, "ep": WHOLE_EXPERTS, "drift": DRIFTED}
    attempts = [(name, kind) for kind, names in kinds.items() for name in names]
    return _run(tmp_path_factory.mktemp("cpu"), 2, [*attempts, *RELOADED, *REFUSALS])


@pytest.fixture(scope="module")
def one_gpu(tmp_path_factory):
    return _run(tmp_path_factory.mktemp("gpu"), 1, [(name, "tp") for name in CASES], gpu=True)


def _plan(name, folder, *flags):
    online = ["--quantization=mxfp4"] if (CASES | UNSERVED)[name].flags else []
    return run_json("plan", folder, "--engine=vllm", *online, *flags)


def _assert_served(ranks, name, kind, backend="reference"):
    precision = "fp8" if name in IN_FP8 else "bf16"
    for served in (rank[name, kind] for rank in ranks):
        assert "refusal" not in served, served["refusal"]
        assert (served["backend"], served["precision"]) == (backend, precision)
        assert served["error"] < BOUNDS[precision]
    flags = f"--tp={len(ranks)}", *(["--ep"] if kind == "ep" else [])
    (planned,) = _plan(name, served["folder"], *flags)["geometries"]
    assert [planned[key] for key in ("experts", "hidden", "intermediate", "top_k")] == served[
        "sizes"
    ]
    assert planned["precision"] == precision or name == "online-a8"  # `plan` has no such flag


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_is_served_as_planned(two_ranks, name):
    _assert_served(two_ranks, name, "tp")


@pytest.mark.parametrize("name", WHOLE_EXPERTS)
def test_ranks_can_hold_whole_experts(two_ranks, name):
    _assert_served(two_ranks, name, "ep")


@pytest.mark.parametrize(("name", "mode"), RELOADED)
def test_a_reload_gives_the_new_checkpoints_output(two_ranks, name, mode):
    _assert_served(two_ranks, name, mode)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_is_served_on_the_tuned_kernels(one_gpu, name):
    _assert_served(one_gpu, name, "tp", "hopper")


def test_the_older_release_has_other_classes_for_the_same_formats(tmp_path):
    attempts = [(name, "tp") for name in DIFFER_IN_OLDER]
    ranks = _run(tmp_path, 1, attempts, source=sources.release_folder(OLDER))
    for name in DIFFER_IN_OLDER:
        _assert_served(ranks, name, "tp")


@pytest.mark.parametrize(("name", "kind"), REFUSALS)
def test_what_cannot_be_served_is_refused(two_ranks, name, kind):
    for refused in (rank[name, kind] for rank in two_ranks):
        assert refused["refusal"].startswith("layer model.layers.0.mlp.experts: ")
        assert REFUSALS[name, kind] in refused["refusal"]
    if kind in ("tp", "ep"):  # `plan` cannot know of the rest
        flags = "--tp=2", *(["--ep"] if kind == "ep" else [])
        assert REFUSALS[name, kind] in _plan(name, refused["folder"], *flags)["error"]


@pytest.mark.parametrize("name", DRIFTED)
def test_a_failed_check_bars_each_format(two_ranks, name):
    for rank in two_ranks:
        assert "no/such/pin.json cannot be read" in rank[name, "drift"]["refusal"]
