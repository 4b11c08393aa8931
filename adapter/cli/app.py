"""The commands and their options. Each imports its work when it runs, so that help is quick."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import msgspec
import typer

from dsv41_moe.adapter.settings import read_settings
from dsv41_moe.kernels.refusal import Refusal

if TYPE_CHECKING:
    from dsv41_moe.adapter.engine import Engine

app = typer.Typer(
    help="Fast MXFP4 mixture-of-experts kernels for vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class EngineName(StrEnum):
    VLLM = "vllm"


EngineOption = Annotated[EngineName, typer.Option(help="The serving engine.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _driver(name: EngineName) -> "Engine":
    from dsv41_moe.adapter.vllm.driver import Vllm

    return {EngineName.VLLM: Vllm}[name]()


def _progress(message: str) -> None:
    typer.echo(message, err=True)


@contextmanager
def _no_traceback(as_json: bool) -> Iterator[None]:
    from dsv41_moe.adapter.process import ProcessFailed

    try:
        yield
    except (Refusal, ProcessFailed) as error:
        typer.echo(str(error), err=True)
        if as_json:
            typer.echo(msgspec.json.encode({"ok": False, "error": str(error)}))
        raise typer.Exit(1) from None


def _finish(result: Any, show: Callable[[Any], None], as_json: bool) -> NoReturn:
    if as_json:
        typer.echo(msgspec.json.encode(result))
    else:
        show(result)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def demo(
    engine: EngineOption = EngineName.VLLM,
    trained: Annotated[
        bool, typer.Option("--trained", help="Fetch a trained model, and print its text.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Serve a small MXFP4 model in the real engine, and check its answer."""
    with _no_traceback(as_json):
        settings = read_settings()
        from dsv41_moe.adapter.cli.show import show_demo
        from dsv41_moe.adapter.demo.run import run_demo

        result = run_demo(_driver(engine), settings, trained=trained, progress=_progress)
    _finish(result, show_demo, as_json)


@app.command()
def bench(
    engine: EngineOption = EngineName.VLLM,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="v41-tp4, v41-tp8, v4-tp4 or oss120. Repeat for more; all by default."),
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(help="A row count. Repeat for more; eight from 1 to 8192 by default."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time our kernels beside the engine's own, on this GPU."""
    with _no_traceback(as_json):
        settings = read_settings()
        from dsv41_moe.adapter.bench.run import run_bench
        from dsv41_moe.adapter.cli.show import show_bench

        result = run_bench(_driver(engine), shape or (), rows or (), settings, _progress)
    _finish(result, show_bench, as_json)
