"""What an engine would make of a launch, for planning where the engine is not installed."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

from dsv41_moe.adapter.planning.graphs import Limits

Format = Literal[
    "deepseek",
    "gpt-oss",
    "mxfp4",
    "compressed-tensors",
    "inc",
    "quark",
    "online",
    "store_dtype",
    "routed_experts_quant_method",
]
"""The last two are keys by which an FP8 checkpoint says that its experts are MXFP4."""


class Launch(NamedTuple):
    """An engine's flags. What is None or empty is left to the engine."""

    ranks: int = 1
    """Tensor-parallel ones."""
    expert_parallel: bool = False
    spec_tokens: int = 0
    max_tokens: int | None = None
    max_requests: int | None = None
    graph_batches: Sequence[int] = ()
    """If given, the engine captures these decode batches and nothing else."""
    online: bool = False
    """The engine rounds experts that are not MXFP4 as it loads them."""
    data_parallel: int = 1
    """Engines, or groups of data-parallel attention. They share their expert layers."""


Reason = tuple[str, str, str]
"""What was found, what is required, and a remedy if there is one."""


class Defaults(NamedTuple):
    title: str
    formats: Collection[Format]
    uneven_experts: bool
    """Whether ranks may hold different numbers of whole experts."""
    limits: Callable[[Launch, Format, bool], Limits]
    """Of the target, or of its DSpark draft if the last argument is true."""
    unserved: Callable[[str, Format, bool], Reason | None] = lambda *_: None
    """Of a `model_type` in one of the formats, under expert parallelism if the last is true."""
    fp8_formats: tuple[Format, ...] = ("deepseek",)
    """Those in which a checkpoint that asks for FP8 activations gets them."""
    groups_share_ranks: bool = False
    """Whether data parallelism divides the tensor-parallel ranks, or else multiplies them."""

    def expert_ranks(self, launch: Launch) -> int:
        return launch.ranks * (1 if self.groups_share_ranks else launch.data_parallel)

    def attention_ranks(self, launch: Launch) -> int:
        return self.expert_ranks(launch) // launch.data_parallel

    def deals_experts(self, launch: Launch) -> bool:
        """Whether a rank holds only some of the experts."""
        return launch.expert_parallel and self.expert_ranks(launch) > 1
