"""One shape's share of the benchmark: its arms load side by side, and then take turns."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import msgspec

from dsv41_moe.adapter.bench.arm import Case, LayerArm, Loaded, Order, open_arm
from dsv41_moe.adapter.bench.floor import Ceilings
from dsv41_moe.adapter.bench.worker import Worker
from dsv41_moe.adapter.engine import Peer
from dsv41_moe.adapter.process import ProcessFailed, scratch_folder
from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.tuning import timing
from dsv41_moe.adapter.tuning.race import Heat
from dsv41_moe.kernels.refusal import Refusal

_WRONG = 0.1
"""Kernels with a larger error do not compute the layer, and cannot be the fastest peer."""


class Arm(msgspec.Struct, frozen=True):
    us: float
    error: float
    """Relative L2, against float32."""
    host_us: float
    """To enqueue an eager call."""


class Point(msgspec.Struct, frozen=True):
    routing: str
    rows: int
    floor_us: float
    floor_share: float
    ratio: float | None
    """Stock time over ours."""
    fastest_peer: str | None
    """Stock is among them."""
    peer_ratio: float | None
    arms: dict[str, Arm]
    adapter_us: float
    """What the engine's layer takes over our kernels alone."""
    plan: str
    """The one that our layer ran."""
    plans: Heat | None = None


class ShapeResult(msgspec.Struct, frozen=True):
    shape: str
    precision: str
    kernels: dict[str, str]
    """Of each peer that loaded."""
    unavailable: dict[str, str]
    """Why each of the others did not, or stopped."""
    weight_ratio: float
    """Our converted bytes over the checkpoint's."""
    ceilings: Ceilings
    points: list[Point]


class Race:
    """Building one starts a process for our arm, for stock and for each peer."""

    def __init__(self, name: str, ours: Order, peers: Mapping[str, Peer], patience: float) -> None:
        self._name, self._order, self._patience = name, ours, patience
        self._asked = {"stock": Peer("auto"), **peers}
        self._arms: dict[str, Worker[LayerArm]] = {}
        self._unavailable: dict[str, str] = {}
        self._loaded: dict[str, Loaded] = {}
        self.failed: dict[str, str] = {}
        """What our arm could not do: the whole shape, or one of its points."""
        with ExitStack() as self._stack:
            self._start("ours")
            for arm, peer in self._asked.items():
                if peer.installed():
                    self._start(arm)
                else:
                    self._unavailable[arm] = f"the package {peer.package} is not installed"
            self._stack = self._stack.pop_all()

    def _start(self, arm: str) -> None:
        order = self._order
        environment = order.engine.environment(gpu=True) | {SWITCH: "0"}  # ours patches for itself
        if peer := self._asked.get(arm):
            order = order._replace(settings=None, backend=peer.backend, every_plan=False)
            environment |= peer.variables
        folder = self._stack.enter_context(scratch_folder())
        worker = Worker(environment, partial(open_arm, order, folder), self._patience)
        self._arms[arm] = self._stack.enter_context(closing(worker))

    def close(self) -> None:
        self._stack.close()

    def _drop(self, arm: str, error: Exception) -> None:
        self._arms.pop(arm).close()
        self._unavailable[arm] = str(error)

    def wait(self) -> None:
        """Until every arm has loaded or failed, and so has left the GPU."""
        for arm, worker in list(self._arms.items()):
            try:
                worker.ready()
                self._loaded[arm] = worker.call(LayerArm.loaded)
            except (ProcessFailed, Refusal) as error:
                self._drop(arm, error)

    def restart_starved(self) -> None:
        """Arms take the most memory while they load, so one that ran out may fit by now."""
        for arm, cause in list(self._unavailable.items()):
            if "out of memory" in cause:
                del self._unavailable[arm]
                self._start(arm)

    def _ask[Result](
        self, arm: str, question: Callable[[Worker[LayerArm]], Result]
    ) -> Result | None:
        """A peer that fails drops out. A failure of our arm is the caller's to handle."""
        try:
            return question(self._arms[arm]) if arm in self._arms else None
        except (ProcessFailed, Refusal) as error:
            if arm == "ours":
                raise
            self._drop(arm, error)
            return None

    def _sample(self, arm: str) -> float:
        return self._ask(arm, lambda worker: worker.call(LayerArm.sample)) or math.inf

    def _point(self, case: Case, ceilings: Ceilings) -> Point:
        began = {
            arm: self._ask(arm, lambda worker: worker.call(LayerArm.begin, case))
            for arm in list(self._arms)
        }
        times = timing.in_turns({arm: partial(self._sample, arm) for arm in self._arms})
        arms = {
            arm: Arm(times[arm], self._loaded[arm].errors[case], host_us)
            for arm in ("ours", *self._asked)
            if arm in self._arms and (host_us := began[arm]) is not None
        }
        ours, ask = times["ours"], self._arms["ours"].call
        right = [name for name, arm in arms.items() if name != "ours" and arm.error <= _WRONG]
        fastest = min(right, key=times.__getitem__, default=None)
        least = ask(LayerArm.floor_us, ceilings)
        return Point(
            routing=case.routing,
            rows=case.rows,
            floor_us=least,
            floor_share=least / ours,
            ratio=times["stock"] / ours if "stock" in arms else None,
            fastest_peer=fastest,
            peer_ratio=times[fastest] / ours if fastest else None,
            arms=arms,
            adapter_us=ask(LayerArm.adapter_us),
            plan=ask(LayerArm.plan),
        )

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ProcessFailed, Refusal) as error:
            self.failed[what] = str(error)

    def _result(self, ceilings: Ceilings, points: list[Point]) -> ShapeResult:
        kernels = {
            arm: ", ".join(filter(None, (self._loaded[arm].kernels, peer.note)))
            for arm, peer in self._asked.items()
            if arm in self._loaded
        }
        _, precision, ratio, _ = self._loaded["ours"]
        missing = dict(self._unavailable)
        return ShapeResult(self._name, precision, kernels, missing, ratio, ceilings, list(points))

    def run(self) -> Iterator[ShapeResult]:
        """Time every case, with the GPU alone. After each comes the result so far."""
        if not (ours := self._arms.get("ours")):
            self.failed[self._name] = self._unavailable["ours"]
            return
        points: list[Point] = []
        with self._attempt(self._name):
            ceilings = ours.call(LayerArm.ceilings)
            for case in self._order.cases:
                with self._attempt(f"{self._name} at {case.rows} rows, {case.routing}"):
                    points.append(self._point(case, ceilings))
                    if self._order.every_plan:
                        heat = ours.call(LayerArm.heat)
                        points[-1] = msgspec.structs.replace(points[-1], plans=heat)
                if points:
                    yield self._result(ceilings, points)
                if ours.closed:
                    return
