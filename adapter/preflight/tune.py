"""Race the plans of a model's layers on seeded weights, with no engine, and keep the winners."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryFile
from typing import NamedTuple

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.engine import Family, LayerShape
from dsv41_moe.adapter.files import write_json
from dsv41_moe.adapter.notation import Override
from dsv41_moe.adapter.planning import Limits, plan_layer
from dsv41_moe.adapter.preflight.plan import Deployment, rank_layers
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.adapter.tuning import race, shapes, shipped, tables
from dsv41_moe.kernels.moe import Experts, Refusal, Workspace

Watch = Callable[[str, int, Iterable[race.Heat]], Iterable[race.Heat]]
"""Passes on a layer's heats, given its name and their number."""


class Entrant(NamedTuple):
    name: str
    layer: shipped.Layer
    routed_experts: int
    limits: Limits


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


def entrants(
    deployment: Deployment | None, names: Sequence[str], max_tokens: int | None, settings: Settings
) -> list[Entrant]:
    """A model's layers, and then the named shapes. A layer that comes twice is raced once."""
    found = [Entrant(*each) for each in rank_layers(deployment, settings)] if deployment else []
    for name in names:
        shape = shapes.parse_shape(name)
        layer = shipped.served_layer(
            shapes.geometry_of(shape, settings),
            biased=shape.family == "gpt-oss",
            mapped=shape.shares > 1,
        )
        found.append(Entrant(name, layer, shape.experts, Limits(max_tokens or workload.ROWS[-1])))
    if not found:
        raise Refusal("there is nothing to tune", "a model or a --shape", "name one")
    return list({(each.layer, each.routed_experts): each for each in found}.values())


def seeded_layer(entrant: Entrant, device: str) -> tuple[Experts, torch.Tensor | None]:
    """The layer and its expert map, as the first rank of a server has them."""
    geometry = entrant.layer.geometry
    family: Family = "gpt-oss" if entrant.layer.down_bias else "deepseek"
    sizes = geometry.experts, geometry.hidden, geometry.intermediate, geometry.top_k
    experts = Experts.from_mxfp4(
        **workload.make_weights(LayerShape(family, *sizes), device)._asdict(),
        top_k=geometry.top_k,
        activation=workload.ACTIVATIONS[family],
        precision=geometry.precision,
    )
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


def _tune(
    entrant: Entrant, settings: Settings, out: Path | None, watch: Watch, device: str
) -> Tuned:
    name, layer, routed_experts, limits = entrant
    chunk = plan_layer(layer.geometry, routed_experts, limits, settings).chunk
    experts, expert_map = seeded_layer(entrant, device)
    workspace = Workspace(experts.device, settings.scratch_mb << 20)
    raced = race.heats(experts, workspace, expert_map, chunk)
    heats = list(watch(name, len(race.row_counts(chunk)), raced))
    key = tables.table_key(experts, expert_map, routed_experts)
    path = out / tables.matched_on(key).file_name() if out else tables.table_path(key)
    plans = race.winners(heats)
    try:
        write_json(path, tables.TunedTable(1, key, plans))
    except OSError as error:
        raise _unwritable(path.parent, error) from None
    gain = geometric_mean(each.gain() for each in heats)
    return Tuned(name, key, str(path), gain, heats, plans)


def run_tune(
    layers: Sequence[Entrant],
    settings: Settings,
    out: Path | None,
    watch: Watch,
    device: str = "cuda",
) -> TuneResult:
    """Write each table to the user's cache or, under a name fit for shipping, to `out`."""
    shapes.require_gpu(settings)
    for entrant in layers:
        shapes.require_room(entrant.name, 2 * shapes.checkpoint_bytes(entrant.layer.geometry))
    folder = out or tables.table_folder()
    try:  # before the races, and not after them
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from None
    return TuneResult(True, [_tune(entrant, settings, out, watch, device) for entrant in layers])
