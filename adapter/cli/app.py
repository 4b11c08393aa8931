"""The commands and their options. Each imports its work when it runs, so that help is quick."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import msgspec
import typer

from dsv41_moe.adapter import notation
from dsv41_moe.adapter.cli.engines import EngineName, default_address, deployment, driver
from dsv41_moe.adapter.planning.launch import Launch
from dsv41_moe.adapter.settings import parsed, read_settings
from dsv41_moe.kernels.refusal import Refusal

if TYPE_CHECKING:
    from dsv41_moe.adapter.gates.setup import Subject

app = typer.Typer(
    help="Fast MXFP4 mixture-of-experts kernels for vLLM and SGLang.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


EngineOption = Annotated[
    EngineName | None,
    typer.Option(
        help="The serving engine.", show_default="the installed one", case_sensitive=False
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MODEL_HELP = "A model's folder, its config.json, or its name on the Hugging Face hub."
TpOption = Annotated[int, typer.Option(min=1, max=1024, help="Tensor-parallel ranks.")]
EpOption = Annotated[bool, typer.Option("--ep", help="Give each rank whole experts.")]


class Quantization(StrEnum):
    MXFP4 = "mxfp4"


QuantizationOption = Annotated[
    Quantization | None,
    typer.Option(help="The engine rounds the experts as it loads them.", case_sensitive=False),
]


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
    engine: EngineOption = None,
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

        result = run_demo(driver(engine), settings, trained=trained, progress=_progress)
    _finish(result, show_demo, as_json)


@app.command()
def check(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    engine: EngineOption = None,
    tp: TpOption = 1,
    ep: EpOption = False,
    quantization: QuantizationOption = None,
    as_json: JsonOption = False,
) -> None:
    """Before a deploy: check the settings, the pin, drift, the GPU and a model."""
    from dsv41_moe.adapter.cli.show import show_check
    from dsv41_moe.adapter.preflight.check import run_check

    launch = Launch(tp, ep, online=bool(quantization))
    planned = None if model is None else deployment(engine, model, launch)
    _finish(run_check(driver(engine).target, planned), show_check, as_json)


@app.command()
def pin(
    out: Annotated[Path, typer.Option(help="The file to write, for DSV41_MOE_PIN to name.")],
    engine: EngineOption = None,
    tp: Annotated[int, typer.Option(help="Ranks to probe, on the CPU: 2, 4 or 8.")] = 2,
    as_json: JsonOption = False,
) -> None:
    """Probe an engine build that has no pin and, if it passes, write one."""
    with _no_traceback(as_json):
        from dsv41_moe.adapter.cli.show import show_pin
        from dsv41_moe.adapter.preflight.pin import run_pin

        result = run_pin(driver(engine), out, tp, _progress)
    _finish(result, show_pin, as_json)


def _engine_limit(text: str) -> Any:
    return typer.Option(min=1, max=notation.MAX_SIZE, help=text, show_default="the engine's")


MaxTokensOption = Annotated[int | None, _engine_limit("The most tokens in a batch.")]
SpecOption = Annotated[int, typer.Option(min=0, max=256, help="Speculative tokens.")]


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    engine: EngineOption = None,
    tp: TpOption = 1,
    ep: EpOption = False,
    quantization: QuantizationOption = None,
    max_tokens: MaxTokensOption = None,
    max_requests: Annotated[int | None, _engine_limit("The most requests in a batch.")] = None,
    graph_bs: Annotated[
        str, typer.Option(help="The batch sizes that the engine captures, as 1-8,10,12.")
    ] = "",
    spec_tokens: SpecOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Show the capacities, chunk, graph coverage and plans that a server would prepare."""
    with _no_traceback(as_json):
        from dsv41_moe.adapter.cli.show import show_plan
        from dsv41_moe.adapter.preflight.plan import run_plan

        batches = parsed("--graph-bs", graph_bs, notation.parse_sizes, notation.SIZES)
        launch = Launch(tp, ep, spec_tokens, max_tokens, max_requests, batches, bool(quantization))
        result = run_plan(deployment(engine, model, launch), read_settings())
    _finish(result, show_plan, as_json)


@app.command()
def status(
    url: Annotated[
        str | None,
        typer.Argument(help="The server's address.", show_default="the engine's on this host"),
    ] = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a running server has done, for each rank and layer."""
    with _no_traceback(as_json):
        from dsv41_moe.adapter.cli.show_proof import show_status
        from dsv41_moe.adapter.status.scrape import metrics_url, run_status

        typed = default_address(engine) if url is None else url
        result = run_status(parsed("URL", typed, metrics_url, "an http or https address"))
    _finish(result, show_status, as_json)


ServedArgument = Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default="the demo's")]
TapeOption = Annotated[
    Path | None, typer.Option(help="A JSON file of token ids.", show_default="built in")
]
ArgsOption = Annotated[str, typer.Option(help="More flags for the engine's server, as one string.")]


def _subject(
    engine: EngineName | None, model: str | None, tp: int, ep: bool, args: str
) -> "Subject":
    from dsv41_moe.adapter.gates.setup import Subject
    from dsv41_moe.adapter.preflight.plan import run_plan

    flags = parsed("--engine-args", f"'{args}'", shlex.split, "flags as a shell would read them")
    if model is not None:  # refuse in seconds what a server would refuse in minutes
        launch = Launch(tp, ep, online=any("mxfp4" in flag for flag in flags))
        run_plan(deployment(engine, model, launch), read_settings())
    return Subject(driver(engine), model, tp, ep, flags)


@app.command()
def gate(
    model: ServedArgument = None,
    engine: EngineOption = None,
    tp: TpOption = 1,
    ep: EpOption = False,
    tape: TapeOption = None,
    engine_args: ArgsOption = "",
    as_json: JsonOption = False,
) -> None:
    """Prove on a real server that our kernels run, that they repeat, and that a fault stops it."""
    with _no_traceback(as_json):
        from dsv41_moe.adapter.gates.tape import read_tape

        settings, tokens = read_settings(), read_tape(tape)
        from dsv41_moe.adapter.cli.show_proof import show_gate
        from dsv41_moe.adapter.gates.gate import run_gate

        result = run_gate(_subject(engine, model, tp, ep, engine_args), tokens, settings, _progress)
    _finish(result, show_gate, as_json)


class Against(StrEnum):
    BATCH = "batch"
    REFERENCE = "reference"
    STOCK = "stock"


@app.command()
def diff(
    model: ServedArgument = None,
    against: Annotated[
        Against,
        typer.Option(
            help="What to compare a single-token walk on our kernels with.", case_sensitive=False
        ),
    ] = Against.BATCH,
    position: Annotated[int, typer.Option(min=0, max=63, help="The token, from 0.")] = 5,
    tolerance: Annotated[
        float, typer.Option(min=0, help="The relative error that does not count as divergent.")
    ] = 0,
    engine: EngineOption = None,
    tp: TpOption = 1,
    ep: EpOption = False,
    tape: TapeOption = None,
    engine_args: ArgsOption = "",
    as_json: JsonOption = False,
) -> None:
    """Compute a token in two ways, and name the first stage at which they differ."""
    with _no_traceback(as_json):
        from dsv41_moe.adapter.gates.tape import read_tape

        settings, tokens = read_settings(), read_tape(tape).up_to(position)
        from dsv41_moe.adapter.cli.show_proof import show_diff
        from dsv41_moe.adapter.gates.diff import run_diff

        subject = _subject(engine, model, tp, ep, engine_args)
        result = run_diff(subject, tokens, against.value, tolerance, settings, _progress)
    _finish(result, show_diff, as_json)


def _repeated(text: str, default: str) -> Any:
    return typer.Option(help=f"{text} Repeat for more.", show_default=default)


SHAPE_HELP = "v41-tp4, v41-tp8, v4-tp4, oss120, or as in gpt-oss:128x2880x2880@k4/ep2."


def _require_unused(options: dict[str, object], needed: str) -> None:
    for name, value in options.items():
        if value:
            raise typer.BadParameter(f"it needs {needed}", param_hint=name)


@app.command()
def bench(
    model: Annotated[
        str | None, typer.Argument(help=MODEL_HELP, show_default="single layers")
    ] = None,
    engine: EngineOption = None,
    shape: Annotated[list[str] | None, _repeated(SHAPE_HELP, "the four named")] = None,
    rows: Annotated[list[int] | None, _repeated("A row count.", "eight from 1 to 8192")] = None,
    routing: Annotated[list[str] | None, _repeated("skewed, uniform or few.", "skewed")] = None,
    peer: Annotated[
        list[str] | None, _repeated("humming, humming-bf16, flashinfer, marlin or none.", "all")
    ] = None,
    plans: Annotated[bool, typer.Option("--plans", help="Time every plan too.")] = False,
    requests: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=4096,
            help="With a model: the requests of a decode step. Repeat for more.",
            show_default="1, 16 and 64",
        ),
    ] = None,
    engine_args: ArgsOption = "",
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds that an arm may take to load or answer.")
    ] = 900,
    out: Annotated[
        Path | None, typer.Option(help="A file for the JSON, written again after each point.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time our kernels beside the engine's own, in single layers or in a whole model."""
    if model is None:
        _require_unused({"--requests": requests, "--engine-args": engine_args}, "a MODEL")
    else:
        layered = {"--shape": shape, "--rows": rows, "--routing": routing, "--peer": peer}
        _require_unused({**layered, "--plans": plans}, "single layers, with no MODEL")
    with _no_traceback(as_json):
        settings = read_settings()
        from dsv41_moe.adapter.bench.model import REQUESTS, Load, run_model
        from dsv41_moe.adapter.bench.run import Request, run_bench
        from dsv41_moe.adapter.cli.show_speed import show_bench, show_model
        from dsv41_moe.adapter.files import keep_latest

        if model is None:
            request = Request(shape or (), rows or (), routing or (), peer or (), plans, timeout)
            layers = run_bench(driver(engine), request, settings, _progress)
            _finish(keep_latest(layers, out), show_bench, as_json)
        subject, load = _subject(engine, model, 1, False, engine_args), Load(requests or REQUESTS)
        steps = run_model(subject.engine, model, subject.flags, load, settings, timeout, _progress)
        result = keep_latest(steps, out)
    _finish(result, show_model, as_json)


@app.command()
def tune(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    shape: Annotated[list[str] | None, _repeated(SHAPE_HELP, "none")] = None,
    engine: EngineOption = None,
    tp: TpOption = 1,
    ep: EpOption = False,
    quantization: QuantizationOption = None,
    max_tokens: MaxTokensOption = None,
    spec_tokens: SpecOption = 0,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the tables.", show_default="the cache")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Race every plan on this GPU, and write the tables that servers pick up and that admit it."""
    if model is None:
        given = {"--tp": tp > 1, "--ep": ep, "--quantization": quantization}
        _require_unused(given | {"--spec-tokens": spec_tokens}, "a MODEL")
    with _no_traceback(as_json):
        settings = read_settings()
        from dsv41_moe.adapter.bench.tune import Job, entrants, run_tune
        from dsv41_moe.adapter.cli.show_speed import show_tune, watch_heats

        launch = Launch(tp, ep, spec_tokens, max_tokens, online=bool(quantization))
        planned = None if model is None else deployment(engine, model, launch)
        layers = entrants(planned, shape or (), max_tokens, settings)
        result = run_tune(layers, Job(driver(engine), settings, out, watch_heats, _progress))
    _finish(result, show_tune, as_json)
