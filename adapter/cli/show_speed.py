"""The results of `bench` and `tune`, as a person reads them."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dsv41_moe.adapter.bench.run import ERROR_BOUNDS, BenchResult
from dsv41_moe.adapter.cli.show import plain_console, print_table, say
from dsv41_moe.adapter.settings import WAY_BACK

if TYPE_CHECKING:
    from dsv41_moe.adapter.bench.model import ModelResult
    from dsv41_moe.adapter.bench.race import Point, ShapeResult
    from dsv41_moe.adapter.bench.tune import TuneResult
    from dsv41_moe.adapter.tuning.race import Heat


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _machine(result: "BenchResult | ModelResult") -> str:
    return ", ".join([result.gpu, *(" ".join(pair) for pair in result.versions.items())])


def _speed(point: "Point") -> dict[str, str]:
    cells = {"routing": point.routing, "rows": str(point.rows)}
    cells |= {f"{name} µs": f"{arm.us:.1f}" for name, arm in point.arms.items()}
    cells |= {
        "over stock": _times(point.ratio),
        "over fastest": _times(point.peer_ratio),
        "of floor": f"{point.floor_share:.0%}",
        "plan": point.plan,
    }
    if heat := point.plans:
        cells |= {"built in": heat.built_in, "best": heat.best, "behind by": _times(heat.ratio)}
    return cells


def _costs(point: "Point") -> dict[str, str]:
    return {
        "routing": point.routing,
        "rows": str(point.rows),
        **{f"{name} error": f"{arm.error:.2%}" for name, arm in point.arms.items()},
        **{f"{name} host µs": f"{arm.host_us:.0f}" for name, arm in point.arms.items()},
        "adapter µs": f"{point.adapter_us:+.1f}",
    }


def _show_shape(shape: "ShapeResult") -> None:
    console = plain_console()
    console.print(
        f"\n{shape.shape}: {shape.precision} activations; "
        f"weights take {shape.weight_ratio:.3f} times the checkpoint's bytes"
    )
    for name, kernels in shape.kernels.items():
        console.print(f"{name}: {kernels}")
    for name, cause in shape.unavailable.items():
        console.print(f"{name} is unavailable: {cause}")
    for cells in (_speed, _costs):
        print_table(list(map(cells, shape.points)))


def show_bench(result: BenchResult) -> None:
    console = plain_console()
    console.print(_machine(result))
    for shape in result.shapes:
        _show_shape(shape)
    console.print(
        f"As geometric means, stock time over ours is {_times(result.mean_ratio)}, "
        f"and the fastest peer's {_times(result.mean_peer_ratio)}"
    )
    for what, cause in result.failed.items():
        console.print(f"FAILED: {what}: {cause}")
    if not result.ok and not result.failed:
        bounds = ", ".join(f"{bound:.1%} in {name}" for name, bound in ERROR_BOUNDS.items())
        say(
            f"FAILED: our error is past its bound ({bounds}). Report it with the "
            f"output of --json, and meanwhile {WAY_BACK}."
        )


def show_model(result: "ModelResult") -> None:
    console = plain_console()
    console.print(_machine(result))
    console.print(result.model + (", with dummy weights" if result.dummy_weights else ""))
    console.print(f"{result.summary}\nstock: {result.stock_kernels}")
    print_table(
        [
            {"step": step.kind, "requests": str(step.requests), "tokens": str(step.tokens)}
            | {f"{name} ms": f"{ms:.2f}" for name, ms in step.ms.items()}
            | {"ratio": _times(step.ratio)}
            | {f"{name} GPU ms": f"{ms:.2f}" for name, ms in (step.gpu_ms or {}).items()}
            for step in result.steps
        ]
    )
    if routes := result.routes:
        console.print(
            f"In a prefill, the busiest expert gets {routes.busiest:.1f} times the mean load, "
            f"and the arms' loads agree in {routes.agreement:.1%} of routes."
        )
    console.print(
        f"The device counted at least {result.counted_calls} calls in each of our layers."
    )
    if not result.ok:
        cause = result.failed or "that is too few for our kernels to have run every step."
        console.print(f"FAILED: {cause}")


def watch_heats(name: str, count: int, heats: Iterable["Heat"]) -> Iterator["Heat"]:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True, emoji=False)) as progress:
        yield from progress.track(heats, count, description=name)


def show_tune(result: "TuneResult") -> None:
    console = plain_console()
    for layer in result.layers:
        geometry = layer.key.layer.geometry
        console.print(
            f"\n{layer.name}: {geometry.experts} experts of {geometry.hidden} x "
            f"{geometry.intermediate}, top-{geometry.top_k}, {geometry.precision}"
        )
        print_table(
            [
                {
                    "rows": str(heat.rows),
                    "built in": heat.built_in,
                    "its µs": f"{heat.us[heat.built_in]:.1f}",
                    "winner": heat.winner,
                    "winner's µs": f"{heat.us[heat.winner]:.1f}",
                    "gain": _times(heat.gain()),
                }
                for heat in layer.heats
            ]
        )
        console.print(f"Every plan gave the same bits. The mean gain is {layer.mean_gain:.3f}x.")
        console.print(f"Wrote {layer.path}")
    say("A server reads the tables in the cache as it starts, so restart any that is running.")
    if result.passed:
        console.print("\nThe kernels passed their tests, so such a table admits this GPU:")
        console.print("\n".join(f"  {name}" for name in result.passed), end="\n\n")
    if isinstance(result.beside_stock, str):
        console.print(f"They could not be timed beside stock, since {result.beside_stock}.")
    elif result.beside_stock:
        show_bench(result.beside_stock)
        console.print("Where stock is faster at the rows that you serve, set DSV41_MOE=0.")
