"""`dsv41-moe tune` on the reference backend, with made-up times, and who picks its tables up."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import msgspec
import pytest
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import exam, tune
from dsv41_moe.adapter.bench.shapes import parse_shape
from dsv41_moe.adapter.engine import Rank
from dsv41_moe.adapter.layer import Layer, Runtime
from dsv41_moe.adapter.planning import Limits
from dsv41_moe.adapter.process import run_apart
from dsv41_moe.adapter.settings import Settings, read_settings
from dsv41_moe.adapter.tuning import shipped, tables, timing
from dsv41_moe.kernels.moe import Experts, Refusal, devices
from dsv41_moe.kernels.plans import Geometry, Gpu, choose_plan
from tests.adapter import configs
from tests.adapter.bench.on_a_cpu import as_if_on_a_gpu
from tests.adapter.cli.command import run, run_json
from tests.adapter.layer.test_life import SPEC

SHAPE, GEOMETRY = "8x64x32@k2", Geometry(8, 64, 32, 2, "fp8")
FAST = "t128"
"""The widest plan is in every heat, and is the built-in choice in none of these."""
H100, A100, SPARK = Gpu((9, 0), 132), Gpu((8, 0), 108), Gpu((12, 1), 48)
SERVED = (
    "8x64x32@k2",
    "8x64x32@k3/ep4",
    "gpt-oss:8x64x32@k2",
    "gpt-oss:8x64x32@k2/ep2",
    "plain:8x64x32@k2",
)


def _times(arms, _):
    """One plan is 0.5% ahead below 4 rows, and twice as fast from there on."""
    rows = len(arms[FAST][0].args[0])
    return dict.fromkeys(arms, 100.0) | {FAST: 99.5 if rows < 4 else 50.0}


def _run_on_a_cpu(run_tune, layers, job):
    return run_tune(layers, job._replace(device="cpu"))


@contextmanager
def a_cpu_as(gpu):
    devices.gpu_of.cache_clear()
    with mock.patch.object(devices, "_NO_GPU", gpu), mock.patch("torch.cuda.is_available", bool):
        yield
    devices.gpu_of.cache_clear()


@pytest.fixture
def on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "shipped")
    monkeypatch.setattr(timing, "microseconds", _times)
    monkeypatch.setattr(tune, "run_tune", partial(_run_on_a_cpu, tune.run_tune))
    monkeypatch.setattr(workload, "make_calls", lambda *a, make=workload.make_calls: make(*a)[:2])
    with as_if_on_a_gpu(), a_cpu_as(H100):
        yield


def tuned(*arguments):
    layers = run_json("tune", "--max-tokens=6", *arguments)["layers"]
    return [msgspec.convert(layer, tune.Tuned) for layer in layers]


@pytest.mark.usefixtures("on_a_cpu")
def test_a_plan_wins_by_a_margin_and_its_table_goes_to_the_cache():
    (layer,) = tuned(f"--shape={SHAPE}", f"--shape=deepseek:{SHAPE}")
    built_in = [choose_plan(GEOMETRY, rows).name for rows in (1, 2, 3)]
    wanted = list(zip((1, 2, 3, 4, 5), (1, 2, 3, 4, 6), (*built_in, FAST, FAST), strict=True))
    assert [(e.first, e.last, e.plan) for e in tables.known_table(layer.key)] == wanted
    shown = run("tune", f"--shape={SHAPE}", "--max-tokens=6")
    row = ["4", choose_plan(GEOMETRY, 4).name, "100.0", FAST, "50.0", "2.00x"]
    assert row in [line.split() for line in shown.stdout.splitlines()]
    assert layer.path in shown.stdout
    assert "5/5" in shown.stderr


@pytest.mark.usefixtures("on_a_cpu")
def test_a_plan_that_changes_a_bit_is_refused_and_nothing_is_written(tmp_path):
    def faulty(*args, plan, stock=Experts.__call__, **kwargs):
        output = stock(*args, plan=plan, **kwargs)
        output.view(torch.int16)[-1, -1] ^= plan.name == FAST and len(output) == 4
        return output

    with mock.patch.object(Experts, "__call__", faulty):
        error = run_json("tune", f"--shape={SHAPE}", "--max-tokens=6")["error"]
    assert f"the plans {FAST} and" in error
    assert "different bits at 4 rows" in error
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.usefixtures("on_a_cpu")
def test_a_plan_that_writes_nothing_is_refused():
    def idle(*args, plan, out, stock=Experts.__call__, **kwargs):
        return out if plan.name == FAST else stock(*args, plan=plan, out=out, **kwargs)

    with mock.patch.object(Experts, "__call__", idle):
        assert "different bits" in run_json("tune", f"--shape={SHAPE}", "--max-tokens=1")["error"]


@pytest.mark.usefixtures("on_a_cpu")
def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    error = run_json("tune", f"--shape={SHAPE}", f"--out={tmp_path / 'file'}")["error"]
    assert "file cannot be written to" in error


@pytest.mark.usefixtures("on_a_cpu")
def test_a_shipped_table_outlives_the_kernels_and_yields_to_the_users(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 8}
    text = configs.DEEPSEEK_V41["text_config"] | sizes | {"dspark_n_routed_experts": 4}
    (tmp_path / "config.json").write_text(json.dumps(configs.DEEPSEEK_V41 | {"text_config": text}))
    model = str(tmp_path), "--tp=2", "--ep", "--spec-tokens=2"
    target, draft = tuned(*model, f"--out={shipped.FOLDER}")
    assert Path(target.path).name == "sm90-132-4x64x32-k6-fp8-of8.json"
    assert Path(draft.path).name == "sm90-132-2x64x32-k3-fp8-of4.json"

    later = msgspec.structs.replace(target.key, kernels="f" * 16, triton="9.9")
    assert tables.known_table(later) == target.plans
    for changes in ({"multiprocessors": 114}, {"capability": (10, 0)}, {"routed_experts": 16}):
        assert tables.known_table(msgspec.structs.replace(later, **changes)) == []
    assert tables.tuned_table(later, lambda: draft.plans[:1]) == tables.known_table(later)
    assert tables.known_table(later) != target.plans

    for planned in run_json("plan", *model)["geometries"]:
        assert planned["shipped_table"]
        assert [e["plan"] for e in planned["plans"] if e["first"] <= 5 <= e["last"]] == [FAST]
    assert "with a shipped table" in run("plan", *model).stdout
    assert "shipped" not in run("plan", str(tmp_path)).stdout


@pytest.mark.usefixtures("on_a_cpu")
def test_a_shipped_table_with_a_plan_that_has_gone_is_ignored(caplog):
    (layer,) = tuned(f"--shape={SHAPE}", f"--out={shipped.FOLDER}")
    Path(layer.path).write_text(Path(layer.path).read_text().replace(f'"{FAST}"', '"gone"'))
    assert tables.known_table(layer.key) == []
    assert "unknown plan 'gone'" in caplog.text


@pytest.fixture
def short_exam(on_a_cpu, monkeypatch):
    """Less its graphs, and with no engine to time."""
    monkeypatch.setattr(exam, "SHAPE", parse_shape("gpt-oss:4x256x128@k2"))
    monkeypatch.setattr(exam, "ROWS", (1, 30))
    monkeypatch.delitem(exam.TESTS, "a graph's replays give the same bits")
    monkeypatch.setattr("dsv41_moe.adapter.drift.target.find_spec", lambda _: None)


def claimed(**settings):
    return Layer(replace(SPEC, trained_with_fp8=True), Runtime(Settings(**settings)))


@pytest.mark.usefixtures("short_exam")
@pytest.mark.parametrize(("gpu", "precisions"), [(A100, ["bf16"]), (SPARK, ["fp8", "bf16"])])
def test_a_gpu_that_we_have_not_run_on_is_refused_until_tune_admits_it(gpu, precisions):
    with a_cpu_as(gpu):
        with pytest.raises(Refusal, match="Remedy: run `dsv41-moe tune MODEL` on it"):
            claimed()
        assert [entrant.name for entrant in tune.entrants(None, (), None, Settings())] == [
            "v41-tp8"
        ]
        result = run_json("tune", f"--shape={SHAPE}", "--max-tokens=1")
        assert [name.split(":")[0] for name in result["passed"]] == [
            precision for precision in precisions for _ in range(len(exam.TESTS) + 1)
        ]
        assert result["beside_stock"] == "vLLM is not installed"
        assert result["layers"][0]["key"]["layer"]["geometry"]["precision"] == precisions[0]
        assert claimed().spec.first_precision(Settings()) == precisions[0]
        upgraded = mock.patch.object(tables, "triton_version", return_value="9.9")
        with upgraded, pytest.raises(Refusal, match="have not been tested on"):
            claimed()
    with a_cpu_as(gpu._replace(multiprocessors=1)), pytest.raises(Refusal, match="not been tested"):
        claimed()


@pytest.mark.usefixtures("short_exam")
def test_a_table_from_a_race_alone_admits_nothing(tmp_path):
    with a_cpu_as(SPARK):
        (layer,) = tuned(f"--shape={SHAPE}")
        Path(layer.path).unlink()
        tables.tuned_table(layer.key, lambda: layer.plans)
        (tables.table_folder() / "damaged.json").write_text("{")
        assert tables.stored_table(layer.key) == layer.plans
        with pytest.raises(Refusal, match="have not been tested on"):
            claimed()


def _scaled(output, **_):
    output *= 1.2


def _wrong_in_one_plan(output, plan=None, **_):
    output[0, 0] += plan is not None and plan.name == "t32"


def _poisoned(output, **_):
    output += output.sum(0) * 0


def _past_its_scratch(output, workspace=None, **_):
    if workspace:
        workspace.scratch._base[-1] = 0


@pytest.mark.usefixtures("short_exam")
@pytest.mark.parametrize(
    ("spoil", "test"),
    [*zip((_scaled, _wrong_in_one_plan, _poisoned, _past_its_scratch), exam.TESTS, strict=False)],
)
def test_kernels_that_fail_a_test_admit_nothing(spoil, test, tmp_path):
    def faulty(*args, stock=Experts.__call__, **options):
        spoil(output := stock(*args, **options), **options)
        return output

    with a_cpu_as(A100), mock.patch.object(Experts, "__call__", faulty):
        assert f"in bf16: {test}." in run_json("tune", f"--shape={SHAPE}")["error"]
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("gpu", "settings", "found"),
    [(A100, {"precision": "fp8"}, "has no FP8 tensor cores"), (Gpu((7, 5), 40), {}, "device is")],
)
def test_what_no_table_can_admit_is_refused(gpu, settings, found):
    with a_cpu_as(gpu), pytest.raises(Refusal, match=found):
        claimed(**settings)


@pytest.mark.gpu
def test_the_kernels_pass_their_own_exam(precision):
    assert len([*exam.sit_exam(precision, Settings(), "cuda")]) == len(exam.TESTS) + 1


@pytest.mark.parametrize("path", sorted(shipped.FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_each_shipped_table_names_todays_plans_and_has_its_own_name(path):
    match, _ = shipped.read(path)
    assert path.name == match.file_name()


def _served(engine):
    """Each layer's key and routed experts, and its error against what the benchmark expects."""
    found = []
    with TemporaryDirectory() as folder, engine.single_layers(64, Rank(Path(folder))):
        for shape in map(parse_shape, SERVED):
            weights, call = (
                workload.make_weights(shape, "cpu"),
                workload.make_calls(shape, 64, "cpu")[0],
            )
            layer = engine.load_layer(shape, weights, read_settings())
            error = workload.error(layer.bind(call)(), workload.expected(shape, weights, call))
            found.append((layer.ours.converted().key, layer.ours.spec.routed_experts, error))
    return found


def test_tables_have_the_keys_that_an_engines_layers_look_for(engine):
    served = run_apart(engine.environment(gpu=False) | {"DSV41_MOE": "0"}, _served, engine)
    entrants = tune.entrants(None, SERVED, None, Settings())
    for entrant, (key, routed_experts, error) in zip(entrants, served, strict=True):
        experts, expert_map = tune.seeded_layer(entrant, Settings(), "cpu")
        assert (experts.layer.key(expert_map), entrant.routed_experts) == (key, routed_experts)
        assert entrant.layer == msgspec.convert(key, shipped.Layer, from_attributes=True)
        assert error < 0.06


@pytest.mark.gpu
def test_a_servers_layer_runs_the_plans_that_were_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (layer,) = tuned("--shape=32x1024x512@k4")
    table = json.loads(Path(layer.path).read_text())
    table["plans"] = [{"first": 1, "last": 6, "plan": FAST}]
    Path(layer.path).write_text(json.dumps(table))
    sizes = {"experts": 32, "routed_experts": 32, "hidden": 1024, "intermediate": 512, "top_k": 4}
    spec = replace(SPEC, **sizes, device=torch.device("cuda"), limits=Limits(6))
    served = Layer(spec, Runtime(Settings(precision="fp8")))
    served.convert(
        workload.make_weights(parse_shape("32x1024x512@k4"), "cuda")[:4], (None, None), None, bool
    )
    assert served.converted().plan.table() == f"1-6={FAST}"


@pytest.mark.parametrize("name", workload.SHAPES)
def test_each_named_shape_ships_with_a_plan_for_every_row_count(name):
    (entrant,) = tune.entrants(None, [name], None, Settings())
    table = shipped.table(shipped.Match(*shipped.USUAL_GPU, entrant.layer, entrant.routed_experts))
    covered = [rows for entry in table for rows in range(entry.first, entry.last + 1)]
    assert covered == list(range(1, workload.ROWS[-1] + 1))
