"""Which of an engine's CUDA graphs have a plan of their own, and which batches have no graph."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple


class Decode(NamedTuple):
    """One kind of decode step. With k speculative tokens, a target model's width is k + 1."""

    width: int
    """Rows for each request."""
    max_batch: int
    graph_batches: tuple[int, ...] = ()


@dataclass(frozen=True)
class Gather:
    """How a step's rows reach a layer that takes the tokens of several ranks."""

    senders: int = 1
    shares: int = 1
    """The senders among which one step's rows are split."""
    to_power_of_two: bool = False

    def rows(self, step_rows: int) -> int:
        """When every engine's step has as many, as under CUDA graphs."""
        each = -(-step_rows // self.shares)
        return self.senders * (1 << (each - 1).bit_length() if self.to_power_of_two else each)


@dataclass(frozen=True)
class Limits:
    """The batches that an engine can hand to one model, be it the target or a draft."""

    max_tokens: int
    decodes: tuple[Decode, ...] = ()
    graph_rows: tuple[int, ...] = ()
    """Of the graphs that take any batch that they can hold."""
    graph_remedy: str = ""
    """How to have the engine capture every decode batch."""
    prefill_rows: tuple[int, ...] = ()
    """Of the graphs that take no decode batch."""
    gather: Gather = field(default_factory=Gather)
    lanes: int = 1
    """How many calls can overlap in time, as micro-batches on streams of their own do."""

    def batches(self, decode: Decode) -> range:
        return range(1, min(decode.max_batch, self.max_tokens // decode.width) + 1)


class Coverage(NamedTuple):
    rows: set[int]
    """Row counts to make capacities of."""
    left_out: set[int]
    """Row counts of the engine's decode graphs that are not among them."""


def cover(limits: Limits, graph_bs: Collection[int] = ()) -> Coverage:
    """Every graph's rows. Given `graph_bs`, those batch sizes stand for the engine's own."""
    captured, chosen = set[int](), set[int]()
    for decode in limits.decodes:
        captured.update(decode.width * batch for batch in decode.graph_batches)
        possible = limits.batches(decode)
        batches = [b for b in graph_bs if b in possible] if graph_bs else decode.graph_batches
        chosen.update(decode.width * batch for batch in batches)
    rows = chosen | ({*limits.graph_rows, *limits.prefill_rows} - captured)
    return Coverage(*({*map(limits.gather.rows, each)} for each in (rows, captured - chosen)))


def ungraphed_batches(limits: Limits) -> list[int]:
    """The decode batch sizes that no graph is large enough for, so that they run eagerly."""
    batches = set[int]()
    for decode in limits.decodes:
        padded_to = (0, *decode.graph_batches, *(r // decode.width for r in limits.graph_rows))
        batches.update(limits.batches(decode)[max(padded_to) :])
    return sorted(batches)
