"""Race the plans of a model's layers on seeded weights, and keep the winners."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryFile
from typing import NamedTuple

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import exam, gpu, shapes
from dsv41_moe.adapter.bench.run import BenchResult, Request, run_bench
from dsv41_moe.adapter.engine import Engine, Family, LayerShape
from dsv41_moe.adapter.files import write_json
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.planning import Limits, plan_layer
from dsv41_moe.adapter.preflight.plan import Deployment, rank_layers
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import race, shipped, tables
from dsv41_moe.adapter.tuning.admission import needs_admission
from dsv41_moe.kernels.moe import Experts, Refusal, Workspace
from dsv41_moe.kernels.moe.devices import gpu_of

_FOR_ADMISSION = "v41-tp8"
"""The smallest named shape, for a GPU that is to be admitted with no model at hand."""
Watch = Callable[[str, int, Iterable[race.Heat]], Iterable[race.Heat]]
"""Passes on a layer's heats, given its name and their number."""


class Entrant(NamedTuple):
    name: str
    layer: shipped.Layer
    routed_experts: int
    limits: Limits

    @property
    def shape(self) -> LayerShape:
        """The benchmark's layer that is most like it."""
        geometry = self.layer.geometry
        unbiased: Family = "deepseek" if geometry.precision == "fp8" else "plain"
        family: Family = "gpt-oss" if self.layer.down_bias else unbiased
        sizes = self.routed_experts, geometry.hidden, geometry.intermediate, geometry.top_k
        return LayerShape(family, *sizes, shares=-(-self.routed_experts // geometry.experts))


class Tuned(msgspec.Struct, frozen=True):
    name: str
    key: tables.TableKey
    path: str
    mean_gain: float
    """The built-in choice's time over the winner's, as a geometric mean of the heats."""
    heats: list[race.Heat]
    plans: list[Override]


class TuneResult(msgspec.Struct, frozen=True):
    ok: bool
    layers: list[Tuned]
    passed: list[str]
    """The kernels' tests, if they were run."""
    beside_stock: BenchResult | str | None
    """The benchmark that followed those tests, or why it could not run."""


class Job(NamedTuple):
    engine: Engine
    settings: Settings
    out: Path | None
    watch: Watch
    progress: Callable[[str], None]
    device: str = "cuda"


def entrants(
    deployment: Deployment | None, names: Sequence[str], max_tokens: int | None, settings: Settings
) -> list[Entrant]:
    """A model's layers, and then the named shapes. A layer that comes twice is raced once."""
    settings = gpu.on_this_gpu(settings)
    found = [Entrant(*each) for each in rank_layers(deployment, settings)] if deployment else []
    if not (found or names) and needs_admission(gpu_of(torch.device("cuda"))):
        names = [_FOR_ADMISSION]
    for name in names:
        shape = shapes.parse_shape(name)
        layer = shipped.served_layer(
            shapes.geometry_of(shape, settings),
            settings,
            biased=shape.family == "gpt-oss",
            mapped=shape.shares > 1,
        )
        found.append(Entrant(name, layer, shape.experts, Limits(max_tokens or workload.ROWS[-1])))
    if not found:
        raise Refusal("there is nothing to tune", "a model or a --shape", "name one")
    return list({(each.layer, each.routed_experts): each for each in found}.values())


def seeded_layer(
    entrant: Entrant, settings: Settings, device: str
) -> tuple[Experts, torch.Tensor | None]:
    """The layer and its expert map, as the first rank of a server has them."""
    geometry = entrant.layer.geometry
    own = replace(entrant.shape, experts=geometry.experts, shares=1)
    weights = workload.make_weights(own, device)
    experts = workload.convert(own, weights, geometry.precision, settings.backend)
    if not entrant.layer.expert_map:
        return experts, None
    ids = torch.arange(entrant.routed_experts, dtype=torch.int32, device=device)
    return experts, ids.where(ids < geometry.experts, -1)


def _unwritable(folder: Path, error: OSError) -> Refusal:
    return Refusal(
        f"{folder} cannot be written to: {error.strerror or error}",
        "a folder for the tables",
        "choose another with --out or XDG_CACHE_HOME",
    )


def _tune(entrant: Entrant, job: Job, passed: Sequence[str]) -> Tuned:
    name, layer, routed_experts, limits = entrant
    chunk = plan_layer(layer.geometry, routed_experts, limits, job.settings).chunk
    experts, expert_map = seeded_layer(entrant, job.settings, job.device)
    workspace = Workspace(experts.device, job.settings.scratch_limit)
    raced = race.heats(experts, workspace, expert_map, chunk)
    heats = list(job.watch(name, len(race.row_counts(chunk)), raced))
    key = tables.table_key(experts, expert_map, routed_experts)
    path = job.out / tables.matched_on(key).file_name() if job.out else tables.table_path(key)
    plans = race.winners(heats)
    try:
        write_json(path, tables.TunedTable(1, key, plans, tuple(passed)))
    except OSError as error:
        raise _unwritable(path.parent, error) from None
    gain = geometric_mean(each.gain() for each in heats)
    return Tuned(name, key, str(path), gain, heats, plans)


def _examine(job: Job) -> list[str]:
    passed: list[str] = []
    for precision in gpu_of(torch.device(job.device)).precisions:
        job.progress(f"Compiling and testing the kernels in {precision}, which takes a minute")
        passed += exam.sit_exam(precision, job.settings, job.device)
    return passed


def _beside_stock(layers: Sequence[Entrant], job: Job) -> BenchResult | str:
    """The tables stand even where that fails: an engine may have no kernels for this GPU."""
    torch.cuda.empty_cache()
    names = [shapes.format_shape(entrant.shape) for entrant in layers]
    most = min(entrant.limits.max_tokens for entrant in layers)
    request = Request(names, [rows for rows in workload.ROWS if rows <= most], peers=["none"])
    try:
        return [*run_bench(job.engine, request, job.settings, job.progress)][-1]
    except Refusal as refusal:
        return refusal.found


def run_tune(layers: Sequence[Entrant], job: Job) -> TuneResult:
    """Write each table to the user's cache or, under a name fit for shipping, to `job.out`.

    The mma family is tested first, and timed beside stock last.
    """
    gpu.require_gpu(job.settings)
    for entrant in layers:
        gpu.require_room(entrant.name, 2 * shapes.checkpoint_bytes(entrant.layer.geometry))
    folder = job.out or tables.table_folder()
    try:  # before the races, and not after them
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from None
    examined = needs_admission(gpu_of(torch.device(job.device))) or job.settings.backend == "mma"
    passed = _examine(job) if examined else []
    tuned = [_tune(entrant, job, passed) for entrant in layers]
    return TuneResult(True, tuned, passed, _beside_stock(layers, job) if examined else None)
