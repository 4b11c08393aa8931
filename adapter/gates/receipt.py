"""What one walk over a tape shows, in a form that repeats from run to run, and the checks on it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec
import torch

from dsv41_moe.adapter.engine import Serving
from dsv41_moe.adapter.gates.session import Session
from dsv41_moe.adapter.gates.tape import sha256
from dsv41_moe.adapter.probe.agent import Probe
from dsv41_moe.adapter.probe.records import Layout, Tapped, Walk, digest

_BF16_ROUNDING = 2.0**-8


class Check(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    detail: str


class Topology(msgspec.Struct, frozen=True):
    ranks: int
    expert_parallel: bool
    experts_per_rank: int
    intermediate_per_rank: int
    device: str
    graph_steps: int
    """Steps that a CUDA graph's replay ran."""


class Receipt(msgspec.Struct, frozen=True):
    """A list has an entry for each rank."""

    format: Literal[1]
    engine: str
    numeric_class: str
    topology: Topology
    layers: int
    steps: int
    input_sha256: str
    positions: tuple[int, int]
    """The first and the last."""
    logits_sha256: str
    calls: list[int]
    joins: list[int]
    hidden_sha256: list[str]
    cache_sha256: list[str]
    join_error: float
    """The furthest that a joined value is from the float32 sum, as a share of its bound."""


def _chain(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _hidden(walk: Walk) -> list[str]:
    """For each step, a digest of what enters each expert layer and leaves its join."""
    return [
        digest(
            *(taps[k] for taps in step.layers.values() for k in ("input", "joined") if k in taps)
        )
        for step in walk.steps
    ]


def join_error(taps: list[Tapped]) -> float:
    """Two ranks must give the sum, rounded once. Each further rank may round once more."""
    partials = [each["partial"].float() for each in taps]
    total = sum(partials[1:], partials[0])
    joined = torch.stack([each["joined"] for each in taps])
    if len(taps) == 2:
        return 0.0 if (joined == total.to(joined.dtype)).all() else torch.inf
    bound = (len(taps) - 1) * _BF16_ROUNDING * torch.stack(partials).abs().sum(0)
    errors = (joined.float() - total).abs()
    return float((errors / bound).where(errors != 0, 0).nan_to_num(torch.inf, torch.inf).max())


def _layer_calls(walks: list[Walk]) -> Iterator[list[Tapped]]:
    """Each call of a layer, on all ranks."""
    for steps in zip(*(walk.steps for walk in walks), strict=False):
        yield from ([step.layers[name] for step in steps] for name in steps[0].layers)


class Evidence(NamedTuple):
    receipt: Receipt
    walks: list[Walk]
    calls: list[dict[str, int]]
    layouts: list[Layout]


def gather_evidence(session: Session, tokens: list[int]) -> Evidence:
    """Prime the first token, and force the rest."""
    before = session.calls()
    walks = session.walk(tokens[:1], tokens[1:])
    calls = session.calls(before)
    layout, steps, engine = session.layouts[0], walks[0].steps, session.engine
    layers = list(session.board.reports[0].converted())
    joined = (taps for taps in _layer_calls(walks) if all("joined" in each for each in taps))
    topology = Topology(
        ranks=layout.ranks,
        expert_parallel=layout.experts < layout.routed_experts,
        experts_per_rank=layout.experts,
        intermediate_per_rank=layout.intermediate,
        device=layout.device,
        graph_steps=max(0, sum(calls[0].values()) - walks[0].eager_calls) // len(layers),
    )
    receipt = Receipt(
        format=1,
        engine=session.ask(Probe.release, engine.target)[0],
        numeric_class="; ".join(sorted({layer.numeric_class for layer in layers})),
        topology=topology,
        layers=len(layers),
        steps=len(steps),
        input_sha256=sha256([token for step in steps for token in step.tokens]),
        positions=(steps[0].positions[0], steps[-1].positions[-1]),
        logits_sha256=_chain(step.logits for step in steps),
        calls=[sum(each.values()) for each in calls],
        joins=[walk.joins for walk in walks],
        hidden_sha256=[_chain(_hidden(walk)) for walk in walks],
        cache_sha256=[_chain(step.cache for step in walk.steps) for walk in walks],
        join_error=max(map(join_error, joined), default=0.0),
    )
    return Evidence(receipt, walks, calls, session.layouts)


def verdict(name: str, faults: Iterable[str], passed: str) -> Check:
    """Its detail is the first of the `faults`, if there is one."""
    first = next(iter(faults), None)
    return Check(name, first is None, first or passed)


def _inputs(evidence: Evidence, tokens: list[int]) -> Iterator[str]:
    wanted = [([token], [position]) for position, token in enumerate(tokens[:-1])]
    for rank, walk in enumerate(evidence.walks):
        if [(step.tokens, step.positions) for step in walk.steps] != wanted:
            yield f"rank {rank} did not read the tape a token at a time, from position 0"


def _logits(evidence: Evidence) -> Iterator[str]:
    for rank, walk in enumerate(evidence.walks):
        for index in (index for index, step in enumerate(walk.steps) if not step.finite):
            yield f"the logits of step {index} on rank {rank} are not finite"


def _calls(evidence: Evidence, steps: int) -> Iterator[str]:
    for rank, calls in enumerate(evidence.calls):
        for name in (name for name, count in calls.items() if count != steps):
            yield f"our kernels ran {name} {calls[name]} times on rank {rank}, in {steps} steps"


def _alike(what: str, digests: list[list[str]], group: int) -> Iterator[str]:
    """Each rank's digests, step by step, against those of the first in its `group` of ranks."""
    for rank, own in enumerate(digests):
        first = rank - rank % group
        for index, (ours, theirs) in enumerate(zip(own, digests[first], strict=False)):
            if ours != theirs:
                yield f"the {what} of rank {rank} and rank {first} differ from step {index}"


def cache_copies(layout: Layout) -> int:
    return max(1, layout.ranks // layout.cache_heads)


def _caches(evidence: Evidence) -> Iterator[str]:
    digests = [[step.cache for step in walk.steps] for walk in evidence.walks]
    for rank, own in enumerate(digests):
        for index, (before, after) in enumerate(pairwise([digest(), *own])):
            if before == after:
                yield f"step {index} wrote nothing to the cache of rank {rank}"
    yield from _alike("caches", digests, cache_copies(evidence.layouts[0]))


def _joins(evidence: Evidence) -> Iterator[str]:
    receipt = evidence.receipt
    wanted = receipt.steps * receipt.layers if receipt.topology.ranks > 1 else 0
    for rank in (rank for rank, joins in enumerate(receipt.joins) if joins != wanted):
        yield f"rank {rank} took part in {receipt.joins[rank]} joins, and not in {wanted}"
    if receipt.join_error > 1:
        yield "a join is not the sum of the ranks' parts, to within its bound"
    if evidence.layouts[0].shared_experts:
        return
    for taps in _layer_calls(evidence.walks):
        for rank, each in enumerate(taps):
            if not torch.equal(each.get("partial", each["output"]), each["ours"]):
                yield f"what rank {rank} passed on for a layer is not our kernels' output"


def _topology(evidence: Evidence, asked: Serving) -> Iterator[str]:
    ran, wanted = evidence.receipt.topology, (asked.ranks, asked.splits_experts)
    if (ran.ranks, ran.expert_parallel) != wanted or len(evidence.walks) != asked.ranks:
        yield f"not as asked: {ran.ranks} ranks ran, with {ran.experts_per_rank} experts each"
    if asked.graphs and ran.graph_steps < evidence.receipt.steps - 1:
        yield f"CUDA graphs ran only {ran.graph_steps} of {evidence.receipt.steps} steps"


def judge(evidence: Evidence, tokens: list[int], asked: Serving) -> list[Check]:
    receipt, steps = evidence.receipt, len(tokens) - 1
    ran, hidden = receipt.topology, [_hidden(walk) for walk in evidence.walks]
    copied = cache_copies(evidence.layouts[0]) > 1
    joins = f"{receipt.joins[0]} on each rank, " + (
        "equal to the float32 sum to the bit"
        if ran.ranks == 2
        else f"within {receipt.join_error:.0%} of their bound"
    )
    return [
        verdict("input", _inputs(evidence, tokens), f"the tape, at positions 0 to {steps - 1}"),
        verdict("logits", _logits(evidence), "all finite"),
        verdict(
            "calls",
            _calls(evidence, steps),
            f"{receipt.calls[0]} on each rank: {steps} steps of {receipt.layers} layers",
        ),
        verdict("joins", _joins(evidence), joins if ran.ranks > 1 else "none, on one rank"),
        verdict("hidden", _alike("hidden states", hidden, ran.ranks), "the same on every rank"),
        verdict(
            "cache",
            _caches(evidence),
            "advances at every step" + (", and its copies are equal" if copied else ""),
        ),
        verdict(
            "topology",
            _topology(evidence, asked),
            f"{ran.ranks} x {ran.device}, {ran.experts_per_rank} experts of width "
            f"{ran.intermediate_per_rank} on each; {ran.graph_steps} steps in CUDA graphs",
        ),
    ]
