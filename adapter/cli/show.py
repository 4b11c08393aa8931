"""Results as a person reads them."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from dsv41_moe.adapter.bench.run import BenchResult
    from dsv41_moe.adapter.demo.run import DemoResult

_HEADINGS = ("rows", "ours µs", "stock µs", "ratio", "of floor", "our error", "stock error")


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_demo(result: "DemoResult") -> None:
    console = _console()
    console.print(result.summary)
    if result.text is not None:
        console.print(f"prompt:       {result.prompt!r}\ntext:         {result.text!r}")
    console.print(
        f"{result.engine + ':':<14}{result.tokens}\ntransformers: {result.expected_tokens}"
    )
    console.print("Passed." if result.ok else "FAILED: the tokens differ, or a layer is not ours.")


def show_bench(result: "BenchResult") -> None:
    console = _console()
    console.print(", ".join([result.gpu, *(" ".join(pair) for pair in result.versions.items())]))
    for shape in result.shapes:
        console.print(
            f"\n{shape.shape}: {shape.precision} activations, beside {shape.stock_kernels}; "
            f"weights take {shape.weight_ratio:.3f} times the checkpoint's bytes"
        )
        table = Table(*(Column(text, justify="right") for text in _HEADINGS), box=box.SIMPLE_HEAD)
        for point in shape.points:
            ours, stock = point.arms["ours"], point.arms["stock"]
            table.add_row(
                str(point.rows),
                f"{ours.us:.1f}",
                f"{stock.us:.1f}",
                f"{point.ratio:.2f}x",
                f"{point.floor_share:.0%}",
                f"{ours.error:.2%}",
                f"{stock.error:.2%}",
            )
        console.print(table)
    console.print(f"Stock time over ours, as a geometric mean: {result.mean_ratio:.2f}x")
    if not result.ok:
        console.print("FAILED: our error is past its bound (5% in FP8, 0.4% in bf16).")
