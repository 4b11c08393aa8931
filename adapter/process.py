"""Processes and folders that end with a command, however it ends.

An engine needs a process of its own: it reads its environment on import, and prints freely.
Run as a module, this is such a process.
"""

import getpass
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dsv41_moe.adapter import warden
from dsv41_moe.kernels.refusal import Refusal

_PREFIX = "dsv41-moe-"
_CALL, _ANSWER = "call", "answer"
_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_POLL_SECONDS = 0.02


class ProcessFailed(RuntimeError):
    """The process crashed or raised. The message says where its output is."""


@contextmanager
def _warded(parent: Path | None = None) -> Iterator[tuple[Path, Callable[[int], object]]]:
    """A new folder, and a way to have a process group removed ahead of it."""
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    command = sys.executable, "-I", "-S", warden.__file__, folder
    guard = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, process_group=0)
    orders = guard.stdin
    assert orders
    try:
        yield Path(folder), lambda group: orders.write(b"%d\n" % group)
    finally:
        guard.communicate(b"\n")


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    with _warded(parent) as (folder, _):
        yield folder


def _lasting_cache() -> str:
    """Torch keeps what it compiles among the temporary files. This is its usual place."""
    try:
        name = f"torchinductor_{getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        name = f"torchinductor_uid_{os.getuid()}"
    return os.environ.get(_TORCH_CACHE) or str(Path(tempfile.gettempdir(), name))


@contextmanager
def python(
    arguments: Sequence[str], variables: Mapping[str, str], log: Path, pass_fds: Sequence[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """A Python whose children and temporary files end with it, at the end of the block."""
    with ExitStack() as reap, _warded() as (folder, ward), log.open("wb") as output:
        # The working folder may be a model's, whose code must not stand in for a library.
        own = {"TMPDIR": str(folder), "PYTHONSAFEPATH": "1", _TORCH_CACHE: _lasting_cache()}
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # Ours come last: setproctitle does nothing once a library has rewritten the first.
            env={**os.environ, **own, **variables},
            pass_fds=pass_fds,
            process_group=0,
        )
        ward(process.pid)
        reap.callback(process.wait)
        yield process


def failed(cause: str, log: Path) -> ProcessFailed:
    """With a copy of the log that outlasts the command."""
    with tempfile.NamedTemporaryFile(prefix=_PREFIX, suffix=".log", delete=False) as kept:
        kept.write(log.read_bytes())
    return ProcessFailed(f"{cause}\nThe full log is {kept.name}")


def last_words(status: int | None, log: Path) -> str:
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"ended with status {status}, after {last!r:.300}"


@contextmanager
def kept_on_failure() -> Iterator[Path]:
    """A file for a log, in a private folder. An error that is not a refusal keeps a copy."""
    with scratch_folder() as folder:
        try:
            yield (log := folder / "log")
        except (Refusal, ProcessFailed):
            raise
        except Exception as error:
            with log.open("a") as output:
                traceback.print_exception(error, file=output)
            raise failed(f"{type(error).__name__}: {error}", log) from error


def _result(status: int, log: Path) -> Any:
    if status or not log.with_name(_ANSWER).exists():
        raise failed(f"The engine's process {last_words(status, log)}", log)
    result, error = pickle.loads(log.with_name(_ANSWER).read_bytes())
    if error:
        raise error if isinstance(error, Refusal) else failed(error, log)
    return result


def run_together[Result](
    calls: Sequence[tuple[Mapping[str, str], Callable[[], Result]]],
) -> list[Result]:
    """Each call's result from a fresh Python with those variables. The first failure ends all."""
    with ExitStack() as stack:
        running = {}
        for index, (variables, call) in enumerate(calls):
            folder = stack.enter_context(scratch_folder())
            (folder / _CALL).write_bytes(pickle.dumps(sys.path) + pickle.dumps(call))
            log = folder / "log"
            running[index] = stack.enter_context(_answering(folder, variables, log)), log
        results: dict[int, Result] = {}
        while len(results) < len(calls):
            time.sleep(_POLL_SECONDS)
            for index, (process, log) in running.items():
                if index not in results and (status := process.poll()) is not None:
                    results[index] = _result(status, log)
    return [results[index] for index in running]


def run_apart[**Arguments, Result](
    environment: Mapping[str, str],
    function: Callable[Arguments, Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Result:
    """`function`'s result from a fresh Python, whose output is kept only if it fails."""
    return run_together([(environment, partial(function, *args, **kwargs))])[0]


def _answering(
    folder: Path, variables: Mapping[str, str], log: Path
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    return python(["-m", __name__, str(folder)], variables, log)


def _answer(folder: Path) -> None:
    try:
        with (folder / _CALL).open("rb") as file:
            sys.path[:] = pickle.load(file)
            call = pickle.load(file)
        answer = pickle.dumps((call(), None))
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        cause = error if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
        answer = pickle.dumps((None, cause))
    (folder / _ANSWER).write_bytes(answer)
    sys.stdout.flush()
    os._exit(0)  # whatever threads and children the engine has left


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
