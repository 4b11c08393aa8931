"""How a stage hands over a kernel: to be launched, or at warm-up to be compiled."""

from typing import Any, Protocol


class Submit(Protocol):
    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None: ...


OPTIONS = {"launch_pdl": True}
"""Of every launch."""


def launch_now(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    kernel[grid](*args, **OPTIONS, **options)
