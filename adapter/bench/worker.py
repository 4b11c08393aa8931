"""An object that lives in a process of its own, whose crash or hang harms no other.

Run as a module, this is that process.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Concatenate, NoReturn

from dsv41_moe.adapter.process import ProcessFailed
from dsv41_moe.kernels.refusal import Refusal

_CAUSE_CHARACTERS = 400


class Worker[Remote]:
    """It starts to enter `make()` at once. Each answer may take `patience` seconds.

    The process outlives a method that raises, but no other failure. Its log is kept after any
    failure but a refusal.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        make: Callable[[], AbstractContextManager[Remote]],
        patience: float,
    ) -> None:
        self._pipe, far_end = Pipe()
        self._patience, self._keep_log = patience, False
        self._entered = False
        with (
            far_end,
            tempfile.NamedTemporaryFile(prefix="dsv41-moe-", suffix=".log", delete=False) as log,
        ):
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[far_end.fileno()],
                process_group=0,  # so that its compilers and ranks end with it
            )
        self._send(make)

    def ready(self) -> None:
        """Wait for the object, if it is not there yet. This comes before any call."""
        if not self._entered:
            self._receive()
            self._entered = True

    @property
    def closed(self) -> bool:
        return self._pipe.closed

    def call[**Arguments, Result](
        self,
        method: Callable[Concatenate[Remote, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        self._send((method, args, kwargs))
        result: Result = self._receive()
        return result

    def close(self) -> None:
        if self.closed:
            return
        self._pipe.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if not self._keep_log:
            self._log.unlink(missing_ok=True)

    def _send(self, message: object) -> None:
        self._deadline = time.monotonic() + self._patience
        with suppress(ConnectionError):  # the answer's absence tells of it
            self._pipe.send(message)

    def _receive(self) -> Any:
        try:
            if not self._pipe.poll(max(0, self._deadline - time.monotonic())):
                self._fail(f"it gave no answer in {self._patience:g} s; see --timeout", fatal=True)
            answer, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._fail(self._last_words(), fatal=True)
        if isinstance(error, Refusal):
            if not self._entered:
                self.close()
            raise error
        if error:
            self._fail(error, fatal=not self._entered)
        return answer

    def _last_words(self) -> str:
        with suppress(subprocess.TimeoutExpired):  # its pipe closes a moment before it ends
            self._process.wait(10)
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended with status {self._process.returncode}, after {last!r}"

    def _fail(self, cause: str, *, fatal: bool) -> NoReturn:
        self._keep_log = True
        if fatal:
            self.close()
        cause = " ".join(cause.split())[:_CAUSE_CHARACTERS]
        raise ProcessFailed(f"{cause}\nThe full log is {self._log}")


def _cause(error: Exception) -> Refusal | str:
    traceback.print_exception(error)
    return error if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


def _answer(pipe: Connection, remote: object) -> NoReturn:
    pipe.send((None, None))
    while True:
        method, args, kwargs = pipe.recv()
        try:
            reply = method(remote, *args, **kwargs), None
        except Exception as error:
            pipe.send((None, _cause(error)))
        else:
            pipe.send(reply)


def _serve(pipe: Connection) -> None:
    with ExitStack() as stack:
        try:
            _answer(pipe, stack.enter_context(pipe.recv()()))
        except Exception as error:
            with suppress(ConnectionError):  # the command has gone, and nobody else will end this
                pipe.send((None, _cause(error)))
            os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
