"""Run an engine in a process of its own: it reads its environment on import, and prints freely."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from dsv41_moe.kernels.refusal import Refusal


class ProcessFailed(RuntimeError):
    """The process crashed or raised. The message says where its output is."""


def _enter(environment: Mapping[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


@contextmanager
def kept_on_failure() -> Iterator[Path]:
    """A file for a log. An error that is not a refusal keeps it, and says where it is."""
    with tempfile.NamedTemporaryFile(prefix="dsv41-moe-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    keep = False
    try:
        yield log
    except Refusal:
        raise
    except Exception as error:
        keep = True
        with log.open("a") as output:
            traceback.print_exception(error, file=output)
        raise ProcessFailed(f"{type(error).__name__}: {error}\nThe full log is {log}") from error
    finally:
        if not keep:
            log.unlink()


def run_apart[**Arguments, Result](
    environment: Mapping[str, str],
    function: Callable[Arguments, Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Result:
    """`function`'s result from a fresh Python, whose output is kept only if it fails."""
    spawn = multiprocessing.get_context("spawn")
    with (
        kept_on_failure() as log,
        ProcessPoolExecutor(1, spawn, _enter, (environment, log)) as pool,
    ):
        return pool.submit(function, *args, **kwargs).result()
