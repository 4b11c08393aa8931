"""The arguments and options that several commands take."""

import os
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from dsv41_moe.adapter.cli.engines import EngineName
from dsv41_moe.adapter.notation import MAX_SIZE


class Quantization(StrEnum):
    MXFP4 = "mxfp4"


def model_argument(default: str | bool = False) -> Any:
    text = "A model's folder, its config.json, or its name on the Hugging Face hub."
    return typer.Argument(metavar="MODEL", help=text, show_default=default)


def engine_limit(text: str, most: int) -> Any:
    return typer.Option(min=1, max=most, help=text, show_default="the engine's")


def repeated(form: str, text: str, default: str | bool, **bounds: Any) -> Any:
    text += " Repeat for more."
    return typer.Option(metavar=form, help=text, show_default=default, **bounds)


def shape_option(default: str | bool) -> Any:
    text = "v41-tp4, v41-tp8, v4-tp4, oss120, or as in gpt-oss:128x2880x2880@k4/ep2."
    return repeated("<shape>", text, default)


def _at_home(path: Path | None) -> Path | None:
    """A shell leaves the ~ of --out=~/name as it is."""
    return path and Path(os.path.expanduser(path))


def out_option(text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, show_default=default, callback=_at_home)


def require_unused(options: Mapping[str, object], needed: str) -> None:
    for name, value in options.items():
        if value:
            raise typer.BadParameter(f"it needs {needed}", param_hint=name)


Engine = Annotated[
    EngineName | None,
    typer.Option(
        help="The serving engine.", show_default="the installed one", case_sensitive=False
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Tp = Annotated[int, typer.Option(min=1, max=1024, help="Tensor-parallel ranks.")]
Dp = Annotated[
    int,
    typer.Option(
        min=1,
        max=1024,
        help="Data-parallel engines, or in SGLang groups of data-parallel attention.",
    ),
]
Ep = Annotated[bool, typer.Option("--ep", help="Give each rank whole experts.")]
Online = Annotated[
    Quantization | None,
    typer.Option(help="The engine rounds the experts as it loads them.", case_sensitive=False),
]
MaxTokens = Annotated[int | None, engine_limit("The most tokens in a batch.", MAX_SIZE)]
SpecTokens = Annotated[int, typer.Option(min=0, max=256, help="Speculative tokens.")]
Served = Annotated[str | None, model_argument("the demo's")]
Tape = Annotated[
    Path | None, typer.Option(help="A JSON file of token ids.", show_default="built in")
]
EngineArgs = Annotated[
    str, typer.Option(help="More flags for the engine's server, as one string.", show_default=False)
]
