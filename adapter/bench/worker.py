"""An object that lives in a process of its own, whose crash or hang harms no other.

Run as a module, this is that process.
"""

import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, NoReturn

from dsv41_moe.adapter.process import failed, last_words, python, scratch_folder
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
        self._patience, self._entered = patience, False
        variables = {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        with far_end, ExitStack() as stack:
            self._log = stack.enter_context(scratch_folder()) / "log"
            arguments, shared = ["-m", __name__, str(far_end.fileno())], [far_end.fileno()]
            self._process = stack.enter_context(python(arguments, variables, self._log, shared))
            self._stack = stack.pop_all()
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
        self._pipe.close()
        self._stack.close()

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
        return f"its process {last_words(self._process.returncode, self._log)}"

    def _fail(self, cause: str, *, fatal: bool) -> NoReturn:
        error = failed(" ".join(cause.split())[:_CAUSE_CHARACTERS], self._log)
        if fatal:
            self.close()
        raise error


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
            with suppress(ConnectionError):  # the command has gone
                pipe.send((None, _cause(error)))
            os._exit(1)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
