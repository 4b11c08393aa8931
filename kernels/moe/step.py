"""One launch of a call, described once for any number of rows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsv41_moe.kernels.moe.call import Batch
from dsv41_moe.kernels.moe.devices import gpu_of
from dsv41_moe.kernels.plans.gpus import HOPPER


class Step(NamedTuple):
    kernel: Any
    programs: Callable[[int], int]
    """How many, from the rows of a call."""
    arguments: tuple[Any, ...]
    """A string stands for that attribute of each call's `Batch`."""
    options: Mapping[str, int | str]

    def values(self, batch: Batch) -> list[Any]:
        return [getattr(batch, each) if isinstance(each, str) else each for each in self.arguments]

    def compile(self, batch: Batch) -> Any:
        """The kernel for calls of this batch's types, or its future in a parallel compile."""
        dependent = gpu_of(batch.tokens.device).capability >= HOPPER
        options = {"launch_pdl": dependent, "enable_fp_fusion": True, **self.options}
        return self.kernel.warmup(*self.values(batch), grid=None, **options)


def ceil_div(total: int, size: int) -> int:
    """Triton's own takes microseconds, which each call would pay."""
    return -(-total // size)
