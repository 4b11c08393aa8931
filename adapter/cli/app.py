"""The commands. Each imports its work when it runs, so that help is quick."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsv41_moe.adapter import notation
from dsv41_moe.adapter.cli import options
from dsv41_moe.adapter.cli.engines import EngineName, default_address, deployment, driver
from dsv41_moe.adapter.cli.options import model_argument, out_option, repeated, require_unused
from dsv41_moe.adapter.cli.outcome import Commands, finish
from dsv41_moe.adapter.cli.progress import progress_lines
from dsv41_moe.adapter.planning.launch import Launch
from dsv41_moe.adapter.settings import parsed, read_settings

if TYPE_CHECKING:
    from dsv41_moe.adapter.gates.setup import Subject

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing its renderer would double the time of --help
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"dsv41-moe {version('dsv41-moe')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fast MXFP4 mixture-of-experts kernels for vLLM and SGLang.

    The engine loads the plugin itself, so serve as usual. Run `check` before that, and `status`
    after it. DSV41_MOE=0 turns the plugin off.
    """


@app.command(short_help="Serve a small model in the real engine, and check its answer.")
def demo(
    engine: options.Engine = None,
    trained: Annotated[
        bool, typer.Option("--trained", help="Fetch a trained model, and print its text.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Serve a small MXFP4 model in the real engine, and compare its tokens with transformers'."""
    settings = read_settings()
    with progress_lines() as progress:
        from dsv41_moe.adapter.cli.show import show_demo
        from dsv41_moe.adapter.demo.run import run_demo

        result = run_demo(driver(engine), settings, trained=trained, progress=progress)
    finish(result, show_demo, as_json)


@app.command(short_help="Say whether a server would start here, and take a model.")
def check(
    model: Annotated[str | None, model_argument()] = None,
    engine: options.Engine = None,
    tp: options.Tp = 1,
    dp: options.Dp = 1,
    ep: options.Ep = False,
    quantization: options.Online = None,
    as_json: options.Json = False,
) -> None:
    """Before a deploy: check the settings, the pin, drift, the GPU and a model."""
    if model is None:
        given = {"--tp": tp > 1, "--dp": dp > 1, "--ep": ep, "--quantization": quantization}
        require_unused(given, "a MODEL")
    from dsv41_moe.adapter.cli.show import show_check
    from dsv41_moe.adapter.preflight.check import run_check

    launch = Launch(tp, ep, online=bool(quantization), data_parallel=dp)
    planned = None if model is None else deployment(engine, model, launch)
    finish(run_check(driver(engine).target, planned), show_check, as_json)


@app.command(short_help="Probe a new build of the engine, and write a pin for it.")
def pin(
    out: Annotated[Path, out_option("The file to write, for DSV41_MOE_PIN to name.")],
    engine: options.Engine = None,
    tp: Annotated[int, typer.Option(help="Ranks to probe, on the CPU: 2, 4 or 8.")] = 2,
    as_json: options.Json = False,
) -> None:
    """Probe an engine build that has no pin and, if it passes, write one."""
    if tp not in (2, 4, 8):
        raise typer.BadParameter(f"{tp} is not 2, 4 or 8", param_hint="--tp")
    with progress_lines() as progress:
        from dsv41_moe.adapter.cli.show import show_pin
        from dsv41_moe.adapter.preflight.pin import run_pin

        result = run_pin(driver(engine), out, tp, progress)
    finish(result, show_pin, as_json)


@app.command(short_help="Show what a server would prepare for a model.")
def plan(
    model: Annotated[str, model_argument()],
    engine: options.Engine = None,
    tp: options.Tp = 1,
    dp: options.Dp = 1,
    ep: options.Ep = False,
    quantization: options.Online = None,
    max_tokens: options.MaxTokens = None,
    max_requests: Annotated[
        int | None, options.engine_limit("The most requests in a batch.", 65536)
    ] = None,
    graph_bs: Annotated[
        str,
        typer.Option(
            help="The batch sizes that the engine captures, as 1-8,10,12.",
            show_default="the engine's",
        ),
    ] = "",
    spec_tokens: options.SpecTokens = 0,
    as_json: options.Json = False,
) -> None:
    """Show the capacities, chunk, graph coverage and plans that a server would prepare."""
    from dsv41_moe.adapter.cli.show import show_plan
    from dsv41_moe.adapter.preflight.plan import run_plan

    batches = parsed("--graph-bs", graph_bs, notation.parse_sizes, notation.SIZES)
    launch = Launch(tp, ep, spec_tokens, max_tokens, max_requests, batches, bool(quantization), dp)
    finish(run_plan(deployment(engine, model, launch), read_settings()), show_plan, as_json)


@app.command(short_help="Show what a running server has done.")
def status(
    url: Annotated[
        str | None,
        typer.Argument(
            metavar="URL", help="The server's address.", show_default="the engine's on this host"
        ),
    ] = None,
    engine: options.Engine = None,
    as_json: options.Json = False,
) -> None:
    """Show what a running server has done, for each rank and layer."""
    from dsv41_moe.adapter.cli.show_proof import show_status
    from dsv41_moe.adapter.status.scrape import metrics_url, run_status

    typed = default_address(engine) if url is None else url
    result = run_status(parsed("URL", typed, metrics_url, "an http or https address"))
    finish(result, show_status, as_json)


def _subject(
    engine: EngineName | None, model: str | None, tp: int, ep: bool, args: str
) -> "Subject":
    from dsv41_moe.adapter.preflight.plan import verify_deployment

    flags = parsed("--engine-args", args, shlex.split, "flags as a shell would read them")
    if model is not None:  # refuse in a second what a server would refuse in minutes
        launch = Launch(tp, ep, online=any("mxfp4" in flag for flag in flags))
        verify_deployment(deployment(engine, model, launch), read_settings())
    from dsv41_moe.adapter.gates.setup import Subject

    return Subject(driver(engine), model, tp, ep, flags)


@app.command(short_help="Prove on a real server that our kernels run.")
def gate(
    model: options.Served = None,
    engine: options.Engine = None,
    tp: options.Tp = 1,
    ep: options.Ep = False,
    tape: options.Tape = None,
    engine_args: options.EngineArgs = "",
    as_json: options.Json = False,
) -> None:
    """Prove on a real server that our kernels run, that they repeat, and that a fault stops it."""
    from dsv41_moe.adapter.gates.tape import read_tape

    settings, tokens = read_settings(), read_tape(tape)
    with progress_lines() as progress:
        subject = _subject(engine, model, tp, ep, engine_args)
        from dsv41_moe.adapter.cli.show_proof import show_gate
        from dsv41_moe.adapter.gates.gate import run_gate

        result = run_gate(subject, tokens, settings, progress)
    finish(result, show_gate, as_json)


class Against(StrEnum):
    BATCH = "batch"
    REFERENCE = "reference"
    STOCK = "stock"


@app.command(short_help="Find the first stage at which a token's values drift.")
def diff(
    model: options.Served = None,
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
    engine: options.Engine = None,
    tp: options.Tp = 1,
    ep: options.Ep = False,
    tape: options.Tape = None,
    engine_args: options.EngineArgs = "",
    as_json: options.Json = False,
) -> None:
    """Compute a token in two ways, and name the first stage at which they differ."""
    from dsv41_moe.adapter.gates.tape import read_tape

    settings, tokens = read_settings(), read_tape(tape).up_to(position)
    with progress_lines() as progress:
        subject = _subject(engine, model, tp, ep, engine_args)
        from dsv41_moe.adapter.cli.show_proof import show_diff
        from dsv41_moe.adapter.gates.diff import run_diff

        result = run_diff(subject, tokens, against.value, tolerance, settings, progress)
    finish(result, show_diff, as_json)


@app.command(short_help="Time our kernels beside the engine's own.")
def bench(
    model: Annotated[str | None, model_argument("single layers")] = None,
    engine: options.Engine = None,
    shape: Annotated[list[str] | None, options.shape_option("the four named")] = None,
    rows: Annotated[
        list[int] | None, repeated("<int>", "A row count.", "eight from 1 to 8192")
    ] = None,
    routing: Annotated[
        list[str] | None, repeated("<name>", "skewed, uniform or few.", "skewed")
    ] = None,
    peer: Annotated[
        list[str] | None,
        repeated("<name>", "humming, humming-bf16, flashinfer, marlin or none.", "all"),
    ] = None,
    plans: Annotated[bool, typer.Option("--plans", help="Time every plan too.")] = False,
    requests: Annotated[
        list[int] | None,
        repeated(
            "<int>", "With a model: a decode step's requests.", "1, 16 and 64", min=1, max=4096
        ),
    ] = None,
    engine_args: options.EngineArgs = "",
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds that an arm may take to load or answer.")
    ] = 900,
    out: Annotated[
        Path | None, out_option("A file for the JSON, written again after each point.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time our kernels beside the engine's own, in single layers or in a whole model."""
    if model is None:
        require_unused({"--requests": requests, "--engine-args": engine_args}, "a MODEL")
    else:
        layered = {"--shape": shape, "--rows": rows, "--routing": routing, "--peer": peer}
        require_unused({**layered, "--plans": plans}, "single layers, with no MODEL")
    settings = read_settings()
    from dsv41_moe.adapter.bench.model import REQUESTS, Load, run_model
    from dsv41_moe.adapter.bench.run import Request, run_bench
    from dsv41_moe.adapter.cli.show_speed import show_bench, show_model
    from dsv41_moe.adapter.files import keep_latest

    if model is None:
        request = Request(shape or (), rows or (), routing or (), peer or (), plans, timeout)
        with progress_lines() as progress:
            layers = keep_latest(run_bench(driver(engine), request, settings, progress), out)
        finish(layers, show_bench, as_json)
    subject, load = _subject(engine, model, 1, False, engine_args), Load(requests or REQUESTS)
    with progress_lines() as progress:
        steps = run_model(subject.engine, model, subject.flags, load, settings, timeout, progress)
        result = keep_latest(steps, out)
    finish(result, show_model, as_json)


@app.command(short_help="Find the best plans for this GPU, and admit it.")
def tune(
    model: Annotated[str | None, model_argument()] = None,
    shape: Annotated[list[str] | None, options.shape_option(False)] = None,
    engine: options.Engine = None,
    tp: options.Tp = 1,
    dp: options.Dp = 1,
    ep: options.Ep = False,
    quantization: options.Online = None,
    max_tokens: options.MaxTokens = None,
    spec_tokens: options.SpecTokens = 0,
    out: Annotated[Path | None, out_option("A folder for the tables.", "the cache")] = None,
    as_json: options.Json = False,
) -> None:
    """Race every plan on this GPU, and write the tables that servers pick up and that admit it."""
    if model is None:
        given = {"--tp": tp > 1, "--dp": dp > 1, "--ep": ep, "--quantization": quantization}
        require_unused(given | {"--spec-tokens": spec_tokens}, "a MODEL")
    settings = read_settings()
    with progress_lines() as progress:
        from dsv41_moe.adapter.bench.tune import Job, entrants, run_tune
        from dsv41_moe.adapter.cli.show_speed import show_tune, watch_heats

        launch = Launch(
            tp, ep, spec_tokens, max_tokens, online=bool(quantization), data_parallel=dp
        )
        planned = None if model is None else deployment(engine, model, launch)
        layers = entrants(planned, shape or (), max_tokens, settings)
        result = run_tune(layers, Job(driver(engine), settings, out, watch_heats, progress))
    finish(result, show_tune, as_json)
