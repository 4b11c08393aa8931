"""The benchmark of a whole model: two engines start at once, and then take the GPU in turn."""

import operator
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from dsv41_moe.adapter.bench import gpu
from dsv41_moe.adapter.bench.run import versions
from dsv41_moe.adapter.bench.worker import Worker
from dsv41_moe.adapter.engine import Batching, Engine, WholeModel
from dsv41_moe.adapter.files import as_engine_takes
from dsv41_moe.adapter.process import ProcessFailed
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.adapter.status import Board
from dsv41_moe.adapter.tuning import timing
from dsv41_moe.kernels.refusal import Refusal

REQUESTS = (1, 16, 64)
_PROMPT_TOKENS, _LEAD_STEPS = 16, 8
_PREFILL_REQUESTS = 2
_UNFINISHED = "the run ended before its last step"
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".gguf")


class Load(NamedTuple):
    """What is timed. A round of prefill is short, so there are more of those."""

    requests: Sequence[int] = REQUESTS
    decode_steps: int = 128
    decode_rounds: int = 9
    prefill_tokens: int = 8000
    prefill_rounds: int = 15


class Step(msgspec.Struct, frozen=True):
    kind: str
    """Decode or prefill."""
    requests: int
    tokens: int
    ms: dict[str, float]
    ratio: float
    """Stock time over ours."""
    gpu_ms: dict[str, float] | None = None
    """The part in which the GPU had work. Where a step takes longer, it waits for the host."""


class Routes(msgspec.Struct, frozen=True):
    """Of one prefill."""

    busiest: float
    """The tokens of a layer's busiest expert over those of its average one, as a mean."""
    agreement: float
    """The share of all routes that the two arms' counts for each expert have in common."""


class ModelResult(msgspec.Struct, frozen=True):
    ok: bool
    gpu: str
    versions: dict[str, str]
    model: str
    dummy_weights: bool
    summary: str
    """Our arm's start-up line."""
    stock_kernels: str
    counted_calls: int
    """The fewest that the device counted for any layer of ours while the arms were timed."""
    routes: Routes | None
    steps: list[Step]
    failed: str | None = None
    """Why the steps end early, if they do."""


class ModelArm:
    """An engine, in its process. Both arms draw the same prompts, in the same order."""

    def __init__(self, model: WholeModel) -> None:
        self._model, self._random = model, random.Random(0)
        self._board = Board(model.reports())
        self._profiled = False

    def time_the_gpu(self) -> None:
        """From now on a time is that in which the GPU has work from this process."""
        self._profiled = True

    def _prompts(self, requests: int, tokens: int) -> list[list[int]]:
        ordinary = range(5, self._model.vocabulary * 9 // 10)  # special tokens lie at the ends
        return [self._random.choices(ordinary, k=tokens) for _ in range(requests)]

    def _milliseconds(self, prompts: Sequence[list[int]], count: int) -> float:
        complete = partial(self._model.complete, prompts, count)
        if self._profiled:
            return timing.busy_milliseconds(timing.device_spans(complete))
        began = time.perf_counter()
        complete()
        return 1e3 * (time.perf_counter() - began)

    def decode_ms(self, requests: int, steps: int) -> float:
        """A long answer less a short one, which leaves out the prefill and the start."""
        prompts = self._prompts(requests, _PROMPT_TOKENS)
        short = self._milliseconds(prompts, _LEAD_STEPS)
        return (self._milliseconds(prompts, _LEAD_STEPS + steps) - short) / steps

    def prefill_ms(self, tokens: int) -> float:
        return self._milliseconds(self._prompts(_PREFILL_REQUESTS, tokens // _PREFILL_REQUESTS), 1)

    def loads(self, tokens: int) -> list[list[int]]:
        self._random.seed(1)  # an arm that failed may have drawn more than the other
        return self._model.loads(self._prompts(_PREFILL_REQUESTS, tokens // _PREFILL_REQUESTS))

    def kernels(self) -> list[str]:
        return self._model.kernels()

    def summary(self) -> str:
        return "".join(report.models[0].summary() for report in self._model.reports()[:1])

    def calls(self) -> list[int]:
        """What the device has counted for each of the target's layers that is ours."""
        return [
            ledger.counts(layer.tag)[0]
            for rank, ledger in self._board.ledgers.items()
            for layer in self._board.reports[rank].models[0].converted
        ]


@contextmanager
def _open_arm(start: Callable[[Batching], WholeModel], batching: Batching) -> Iterator[ModelArm]:
    yield ModelArm(start(batching))


def _batching(model: str, load: Load, flags: Sequence[str]) -> Batching:
    folder = Path(model := as_engine_takes(model))
    dummy = folder.is_dir() and not any(file.suffix in _WEIGHT_FILES for file in folder.iterdir())
    longest = max(
        load.prefill_tokens // _PREFILL_REQUESTS + 1,
        _PROMPT_TOKENS + _LEAD_STEPS + load.decode_steps,
    )
    requests = max(_PREFILL_REQUESTS, *load.requests)
    most = max(load.prefill_tokens, longest, requests)
    request_tokens, batch_tokens = (1 << (tokens - 1).bit_length() for tokens in (longest, most))
    return Batching(model, dummy, requests, request_tokens, batch_tokens, tuple(flags))


def _require_two_kinds(arms: Mapping[str, Worker[ModelArm]]) -> str:
    """Stock's kernels, given that all of our arm's MXFP4 layers are ours, and none of its are."""
    ours, stock = (arms[name].call(ModelArm.kernels) for name in ("ours", "stock"))
    if not arms["ours"].call(ModelArm.calls) or set(ours) & set(stock):
        raise Refusal(
            f"our arm runs {sorted(set(ours))}, and the stock arm {sorted(set(stock))}",
            "our kernels in every MXFP4 expert layer of one arm, and in none of the other",
            f"run `dsv41-moe check`, and unset {SWITCH}_STRICT to see why a layer is not ours",
        )
    return ", ".join(sorted(set(stock)))


def _times(
    arms: Mapping[str, Worker[ModelArm]], load: Load
) -> Iterator[tuple[str, int, int, dict[str, float]]]:
    """Each step's kind, requests and tokens, and the arms' milliseconds."""

    def timed(rounds: int, method: Callable[..., float], *args: int) -> dict[str, float]:
        samplers = {name: partial(arm.call, method, *args) for name, arm in arms.items()}
        return timing.in_turns(samplers, rounds, warm_rounds=1)

    for requests in dict.fromkeys(load.requests):
        ms = timed(load.decode_rounds, ModelArm.decode_ms, requests, load.decode_steps)
        yield "decode", requests, requests, ms
    ms = timed(load.prefill_rounds, ModelArm.prefill_ms, load.prefill_tokens)
    yield "prefill", _PREFILL_REQUESTS, load.prefill_tokens, ms


def _with_gpu_times(
    steps: Sequence[Step], arms: Mapping[str, Worker[ModelArm]], load: Load
) -> list[Step]:
    """Ranks in processes of their own escape the profiler, and then a step has none."""
    for arm in arms.values():
        arm.call(ModelArm.time_the_gpu)
    brief = load._replace(
        decode_steps=-(-load.decode_steps // 4), decode_rounds=1, prefill_rounds=1
    )
    return [
        replace(step, gpu_ms=ms if all(ms.values()) else None)
        for step, (*_, ms) in zip(steps, _times(arms, brief), strict=True)
    ]


def compare_loads(ours: list[list[int]], stock: list[list[int]]) -> Routes | None:
    """None if the prefill ran in a graph, where nothing counts."""
    if not ours or not stock:
        return None
    shared = sum(sum(map(min, *pair)) for pair in zip(ours, stock, strict=False))
    routes = max(sum(map(sum, layers)) for layers in (ours, stock))
    return Routes(mean(max(layer) / mean(layer) for layer in ours), shared / routes)


@contextmanager
def _optional(what: str, progress: Callable[[str], None]) -> Iterator[None]:
    """The times hold without it."""
    progress(f"Measuring {what}")
    try:
        yield
    except ProcessFailed as error:
        progress(f"Could not measure {what}: {error}")


def run_model(
    engine: Engine,
    model: str,
    flags: Sequence[str],
    load: Load,
    settings: Settings,
    patience: float,
    progress: Callable[[str], None],
) -> Iterator[ModelResult]:
    """The result so far, after each step. A folder with no weights gets dummy ones."""
    batching = _batching(model, load, flags)
    make = partial(_open_arm, engine.model_runner(), batching)
    gpu.require_gpu(settings)
    environment, packages = engine.environment(gpu=True), versions(engine)
    progress("Starting the engine with and without the plugin, which takes some minutes")
    with ExitStack() as stack:
        arms = {
            name: stack.enter_context(closing(Worker(environment | {SWITCH: on}, make, patience)))
            for name, on in (("ours", "1"), ("stock", "0"))
        }
        for arm in arms.values():
            arm.ready()
        stock_kernels, ask = _require_two_kinds(arms), arms["ours"].call
        result = ModelResult(
            ok=False,
            gpu=torch.cuda.get_device_name(),
            versions=packages,
            model=model,
            dummy_weights=batching.dummy_weights,
            summary=ask(ModelArm.summary),
            stock_kernels=stock_kernels,
            counted_calls=0,
            routes=None,
            steps=[],
            failed=_UNFINISHED,
        )
        progress(result.summary)
        before = ask(ModelArm.calls)
        try:
            for kind, requests, tokens, ms in _times(arms, load):
                step = Step(kind, requests, tokens, ms, ms["stock"] / ms["ours"])
                calls = min(map(operator.sub, ask(ModelArm.calls), before))
                result = replace(result, steps=[*result.steps, step], counted_calls=calls)
                times = " and ".join(f"{name} {each:.3f} ms" for name, each in ms.items())
                progress(f"Timed a {kind} step of {tokens} tokens: {times}")
                yield result
        except (ProcessFailed, Refusal) as error:
            yield replace(result, failed=str(error))
            return
        # With speculation a step gives several tokens, but a timed answer still takes one.
        least = load.decode_rounds * (len(result.steps) - 1) + load.prefill_rounds
        with _optional("the GPU's part of each step", progress):
            result = replace(result, steps=_with_gpu_times(result.steps, arms, load))
        with _optional("the experts' loads", progress):
            loads = [arm.call(ModelArm.loads, load.prefill_tokens) for arm in arms.values()]
            result = replace(result, routes=compare_loads(*loads))
    yield replace(result, ok=result.counted_calls >= least, failed=None)
