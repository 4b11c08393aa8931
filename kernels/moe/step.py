"""One launch of a call, described once for any number of rows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsv41_moe.kernels.moe.call import Batch

_OPTIONS = {"launch_pdl": True, "enable_fp_fusion": True}


class Step(NamedTuple):
    kernel: Any
    programs: Callable[[int], int]
    """How many, from the rows of a call."""
    arguments: tuple[Any, ...]
    """A string stands for that attribute of each call's `Batch`."""
    options: Mapping[str, int]

    def values(self, batch: Batch) -> list[Any]:
        return [getattr(batch, each) if isinstance(each, str) else each for each in self.arguments]

    def compile(self, batch: Batch) -> Any:
        """The kernel for calls of this batch's types, or its future in a parallel compile."""
        return self.kernel.warmup(*self.values(batch), grid=None, **_OPTIONS, **self.options)


def ceil_div(total: int, size: int) -> int:
    """Triton's own takes microseconds, which each call would pay."""
    return -(-total // size)
