"""The benchmark of single layers: shapes compile side by side, and then take the GPU in turn."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from statistics import geometric_mean
from typing import NamedTuple, cast, get_args

import msgspec
import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench import gpu, shapes
from dsv41_moe.adapter.bench.arm import Case, Order
from dsv41_moe.adapter.bench.race import Race, ShapeResult
from dsv41_moe.adapter.drift.build import kernels_fingerprint
from dsv41_moe.adapter.engine import Engine, Peer
from dsv41_moe.adapter.planning import even_chunk
from dsv41_moe.adapter.settings import Settings
from dsv41_moe.kernels.moe import Refusal
from dsv41_moe.kernels.plans import Geometry, Precision, chunk_rows

ERROR_BOUNDS = {"fp8": 0.05, "bf16": 0.004}
MAX_ROWS = 65536
_UNFINISHED = "the run ended before this shape did"
_LOADING_COPIES, _PROCESS_BYTES = 2.75, 1.5e9
"""Of device memory, an arm takes about this many checkpoints while it loads, and this beside."""


class Request(NamedTuple):
    """As the user wrote it. What is empty takes its default."""

    shapes: Sequence[str] = ()
    rows: Sequence[int] = ()
    routings: Sequence[str] = ()
    peers: Sequence[str] = ()
    every_plan: bool = False
    patience: float = 900


class BenchResult(msgspec.Struct, frozen=True):
    ok: bool
    """Our kernels ran every shape, with an error within its bound at every point."""
    gpu: str
    versions: dict[str, str]
    mean_ratio: float | None
    """Geometric, over all points that have one."""
    mean_peer_ratio: float | None
    shapes: list[ShapeResult]
    failed: dict[str, str]
    """The shapes and points that our arm did not finish, and why."""


class _Entry(NamedTuple):
    order: Order
    peers: dict[str, Peer]
    arms: int
    device_bytes: int


def versions(engine: Engine) -> dict[str, str]:
    """A refusal if the engine is not installed."""
    engine.target.folder()
    packages = "dsv41-moe", engine.name, "torch", "triton"
    return {name: version(name) for name in packages} | {"kernels": kernels_fingerprint()}


def _require_among(kind: str, asked: Iterable[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            raise Refusal(
                f"there is no {kind} {name!r:.80}", f"one of {', '.join(known)}", "pick one"
            )


def _cases(request: Request) -> list[Case]:
    if bad := [count for count in request.rows if not 1 <= count <= MAX_ROWS]:
        raise Refusal(f"the row count is {bad[0]}", f"1 to {MAX_ROWS}", "pick one in that range")
    _require_among("routing", request.routings, get_args(workload.Routing))
    return [
        Case(cast(workload.Routing, routing), rows)
        for routing in dict.fromkeys(request.routings or ["skewed"])
        for rows in dict.fromkeys(request.rows or workload.ROWS)
    ]


def _chosen(known: Mapping[str, Peer], named: Sequence[str]) -> dict[str, Peer]:
    """With none named, all of them; but then none may keep the others waiting for a long build."""
    if named:
        return {name: peer for name, peer in known.items() if name in named}
    return {
        name: peer._replace(variables={**peer.variables, **peer.prebuilt_only})
        for name, peer in known.items()
    }


def _as_served(settings: Settings, geometry: Geometry, cases: Sequence[Case]) -> Settings:
    """Each case has a plan of its own, as a graph does, and the largest is the token limit."""
    rows = {case.rows for case in cases}
    chunk = even_chunk(max(rows), chunk_rows(geometry, settings.scratch_limit))
    return msgspec.structs.replace(settings, ladder=settings.ladder or tuple({*rows, chunk}))


def _entries(engine: Engine, request: Request, settings: Settings) -> dict[str, _Entry]:
    cases, entries = _cases(request), {}
    names = dict.fromkeys(name for each in get_args(Precision) for name in engine.peers(each))
    _require_among("peer", request.peers, [*names, "none"])
    for name in request.shapes or workload.SHAPES:
        shape = shapes.parse_shape(name)
        geometry = shapes.geometry_of(shape, settings)
        peers = _chosen(engine.peers(geometry.precision), request.peers)
        each = _LOADING_COPIES * shapes.checkpoint_bytes(geometry) + _PROCESS_BYTES
        arms = 2 + sum(peer.installed() for peer in peers.values())
        served = _as_served(settings, geometry, cases)
        order = Order(engine, shape, cases, served, every_plan=request.every_plan)
        entries[name] = _Entry(order, peers, arms, int(arms * each))
    return entries


def waves(needs: Mapping[str, tuple[int, int]], cores: int, room: int) -> list[list[str]]:
    """Shapes that can load together, given each one's processes and device bytes."""
    groups: list[list[str]] = []
    for name in needs:
        for group in groups:
            processes, size = map(sum, zip(*(needs[each] for each in (*group, name)), strict=True))
            if processes <= cores and size <= room:
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None


def _loaded_races(
    entries: Mapping[str, _Entry], patience: float, stack: ExitStack
) -> dict[str, Race]:
    races = {
        name: stack.enter_context(closing(Race(name, entry.order, entry.peers, patience)))
        for name, entry in entries.items()
    }
    for stage in (Race.wait, Race.restart_starved, Race.wait):
        for race in races.values():
            stage(race)
    return races


def _summed_up(
    card: str, packages: dict[str, str], results: list[ShapeResult], failed: dict[str, str]
) -> BenchResult:
    points = [point for result in results for point in result.points]
    accurate = all(
        point.arms["ours"].error <= ERROR_BOUNDS[result.precision]
        for result in results
        for point in result.points
    )
    return BenchResult(
        ok=accurate and not failed,
        gpu=card,
        versions=packages,
        mean_ratio=_mean(point.ratio for point in points),
        mean_peer_ratio=_mean(point.peer_ratio for point in points),
        shapes=results,
        failed=failed,
    )


def run_bench(
    engine: Engine, request: Request, settings: Settings, progress: Callable[[str], None]
) -> Iterator[BenchResult]:
    """The result so far, after each point. The last is the whole."""
    entries = _entries(engine, request, gpu.on_this_gpu(settings))
    gpu.require_gpu(settings)
    for name, entry in entries.items():
        gpu.require_room(f"{name} in {entry.arms} arms", entry.device_bytes)
    machine = torch.cuda.get_device_name(), versions(engine)
    results: dict[str, ShapeResult] = {}
    failed = dict.fromkeys(entries, _UNFINISHED)

    def so_far(race: Race) -> BenchResult:
        ordered = [results[name] for name in entries if name in results]
        return _summed_up(*machine, ordered, failed | race.failed)

    needs = {name: (entry.arms, entry.device_bytes) for name, entry in entries.items()}
    for wave in waves(needs, len(os.sched_getaffinity(0)), gpu.gpu_bytes()):
        progress(f"Loading and compiling {', '.join(wave)}, which takes a minute or two")
        with ExitStack() as stack:
            races = _loaded_races({name: entries[name] for name in wave}, request.patience, stack)
            for name, race in races.items():
                with closing(race):
                    for result in race.run():
                        results[name] = result
                        yield so_far(race)
                del failed[name]
                failed |= race.failed
                progress(f"Finished {name}" + (", with failures" if race.failed else ""))
                yield so_far(race)
