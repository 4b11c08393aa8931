"""Plain lines on standard error, which suit a terminal and a CI log alike."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import typer

QUIET_SECONDS = 15.0


@contextmanager
def progress_lines() -> Iterator[Callable[[str], None]]:
    """A function that announces a step. While a step lasts, its time is shown now and then."""
    changed, began, ended = threading.Condition(), time.monotonic(), False

    def say(text: str) -> None:
        with suppress(OSError):  # the work is worth more than a reader who has gone
            typer.echo(text, err=True)

    def announce(step: str) -> None:
        nonlocal began
        with changed:
            began = time.monotonic()
            say(step)
            changed.notify()

    def keep_time() -> None:
        with changed:
            while not ended:
                if not changed.wait(QUIET_SECONDS):
                    say(f"  {time.monotonic() - began:.0f} s so far")

    threading.Thread(target=keep_time, daemon=True).start()
    try:
        yield announce
    finally:
        with changed:
            ended = True
            changed.notify()
