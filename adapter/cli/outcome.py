"""How a command ends: with a result, a refusal, a mistake in its arguments or an interrupt."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from dsv41_moe.adapter.warden import INTERRUPTS
from dsv41_moe.kernels.refusal import Refusal

_GRACE_SECONDS = 20
"""After an interrupt. An alarm then ends the command, and its wardens clear up alone."""


def _print_json(content: object) -> None:
    import msgspec

    typer.echo(msgspec.json.encode(content))


def finish(result: Any, show: Callable[[Any], None], as_json: bool) -> NoReturn:
    (_print_json if as_json else show)(result)
    raise typer.Exit(0 if result.ok else 1)


def _fail(message: str, status: int, as_json: bool) -> NoReturn:
    with suppress(OSError):  # a terminal that has hung up
        if as_json:
            _print_json({"ok": False, "error": message})
        typer.echo(message, err=True)
    raise typer.Exit(status)


@contextmanager
def _interruptible(as_json: bool) -> Iterator[None]:
    """The first signal unwinds the command. One that was being ignored, as under nohup, is."""
    received: list[signal.Signals] = []

    def interrupt(number: int, _: object) -> None:
        if not received:
            received.append(signal.Signals(number))
            signal.alarm(_GRACE_SECONDS)
            raise KeyboardInterrupt

    heeded = (number for number in INTERRUPTS if signal.getsignal(number) != signal.SIG_IGN)
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    except BaseException as error:  # an import that is interrupted can raise anything
        if not received or isinstance(error, typer.Exit):
            raise
        _fail(f"dsv41-moe was stopped by {received[0].name}.", 128 + received[0], as_json)
    finally:
        if received:
            signal.alarm(0)
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _reported(as_json: bool) -> Iterator[None]:
    """Only a bug of ours keeps its traceback. Typer words a mistake in the arguments itself."""
    try:
        with _interruptible(as_json):
            yield
    except (typer.Exit, BrokenPipeError):
        raise
    except Exception as error:
        from dsv41_moe.adapter.process import ProcessFailed

        if isinstance(error, Refusal | ProcessFailed):
            _fail(str(error), 1, as_json)
        if isinstance(error, OSError):
            _fail(f"dsv41-moe failed: {error}", 1, as_json)
        if as_json:
            message = getattr(error, "format_message", error.__repr__)()
            _print_json({"ok": False, "error": message})
        raise


class Commands(TyperGroup):
    """Under `--json` it prints one object, even if the arguments cannot be parsed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._as_json = "--json" in args
        if flag := self.get_help_option(ctx):
            flag.default = False  # to validate its None, typer would import pydantic
        with _reported(self._as_json):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reported(self._as_json):
            return super().invoke(ctx)
