"""The kernels' tests, for a GPU that the project has not run on. They need no engine or pytest."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dsv41_moe.adapter import workload
from dsv41_moe.adapter.bench.run import ERROR_BOUNDS
from dsv41_moe.adapter.engine import LayerShape
from dsv41_moe.adapter.settings import WAY_BACK, Settings
from dsv41_moe.kernels.moe import Experts, Refusal, Workspace
from dsv41_moe.kernels.plans import PLANS, Precision, scratch_bytes

SHAPE = LayerShape("gpt-oss", 24, 2272, 608, 4)
"""Long enough for every ring to wrap, with a short last step and a partial last block."""
ROWS = 1, 7, 50, 700
_REPLAYS = 100
_GUARD_BYTES = 4096


class Candidate(NamedTuple):
    experts: Experts
    call: tuple[torch.Tensor, ...]
    """Tokens, ids and routing weights."""
    expected: torch.Tensor

    def run(self, rows: int | None = None, **options: object) -> torch.Tensor:
        return self.experts(*(part[:rows] for part in self.call), **options)  # type: ignore[arg-type]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first.view(torch.int16), second.view(torch.int16))


def _is_accurate(candidate: Candidate) -> bool:
    error = workload.error(candidate.run(), candidate.expected)
    return error <= ERROR_BOUNDS[candidate.experts.precision]


def _plans_agree(candidate: Candidate) -> bool:
    whole = candidate.run()
    return all(
        _same(candidate.run(rows, out=torch.zeros_like(whole[:rows]), plan=plan), whole[:rows])
        for plan in PLANS.values()
        for rows in ROWS
    )


def _odd_rows_harm_no_other(candidate: Candidate) -> bool:
    tokens, ids, weights = (part.clone() for part in candidate.call)
    tokens[1::3], ids[1::3], ids[2::3] = torch.nan, 0, -1
    got = candidate.experts(tokens, ids, weights)
    return _same(got[::3], candidate.run()[::3]) and not got[2::3].any()


def _stays_in_bounds(candidate: Candidate) -> bool:
    """Scratch starts as NaN, between guards."""

    def attempt(rows: int) -> bool:
        size, wanted = scratch_bytes(candidate.experts.geometry, rows), candidate.run(rows)
        arena = wanted.new_full((size + 2 * _GUARD_BYTES,), 0xFF, dtype=torch.uint8)
        workspace = Workspace(arena.device, size)
        workspace.scratch = arena[_GUARD_BYTES:-_GUARD_BYTES]
        padded = wanted.new_full((rows + 2, wanted.shape[1]), 7)
        got = candidate.run(rows, out=padded[1:-1], workspace=workspace)
        guards = torch.cat([arena[:_GUARD_BYTES], arena[-_GUARD_BYTES:]])
        return _same(got, wanted) and bool((guards == 0xFF).all() & (padded[[0, -1]] == 7).all())

    return all(map(attempt, ROWS))


def _replays_agree(candidate: Candidate) -> bool:
    """In a graph, each call starts while the one before it is still running."""
    wanted, graph = torch.cat([candidate.run(rows) for rows in 2 * ROWS]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [candidate.run(rows) for rows in 2 * ROWS]

    def replay() -> bool:
        for output in outputs:
            output.zero_()
        graph.replay()
        return _same(torch.cat(outputs), wanted)

    return all(replay() for _ in range(_REPLAYS))


TESTS: dict[str, Callable[[Candidate], bool]] = {
    "the error against float32 is within its bound": _is_accurate,
    "every plan and batch gives the same bits": _plans_agree,
    "padding and NaN rows harm no other row": _odd_rows_harm_no_other,
    "no call reads dirty scratch or writes out of bounds": _stays_in_bounds,
    "a graph's replays give the same bits": _replays_agree,
}


def sit_exam(precision: Precision, settings: Settings, device: str) -> Iterator[str]:
    """Each test as it passes, or a refusal that names the first to fail."""
    weights = workload.make_weights(SHAPE, device)
    call = workload.make_calls(SHAPE, ROWS[-1], device)[0]
    expected = workload.expected(SHAPE, weights, call)
    experts = workload.convert(SHAPE, weights, precision, settings.backend)
    experts.warm(ROWS[-1], experts.workspace)
    yield f"{precision}: small integers are exact in every tile shape"
    for name, passes in TESTS.items():
        if not passes(Candidate(experts, call[:3], expected)):
            raise Refusal(
                f"the kernels fail this test on this GPU, in {precision}: {name}",
                "kernels that pass every test, before a server may run them",
                f"report this fault in dsv41-moe, and {WAY_BACK}",
            )
        yield f"{precision}: {name}"
