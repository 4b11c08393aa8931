"""A ring of slots that some warps fill and others empty. Each role keeps its own turn."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mbarrier


class Channel(NamedTuple):
    """A barrier of each kind for each slot.

    Open none that goes unused. Triton gives its memory to a buffer, which the barrier's cached
    state then overwrites, and only when a multiprocessor has several programs.
    """

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Turn(NamedTuple):
    slot: gl.tensor
    lap: gl.tensor
    """Its parity."""


@gluon.jit
def open_channel(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Channel:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), WRITERS)
        mbarrier.init(empty.index(slot), READERS)
    return Channel(full, empty)


@gluon.jit
def first_turn() -> Turn:
    return Turn(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def after(channel: Channel, turn: Turn) -> Turn:
    last = turn.slot == channel.full.shape[0] - 1
    return Turn(gl.where(last, 0, turn.slot + 1), turn.lap ^ last.to(gl.int32))


@gluon.jit
def acquire(channel: Channel, turn: Turn) -> None:
    """Wait until the slot's readers have left it. On the first lap they all have."""
    mbarrier.wait(channel.empty.index(turn.slot), turn.lap ^ 1)


@gluon.jit
def publish(channel: Channel, turn: Turn) -> Turn:
    """What these warps have stored is there to read. Together they count as one writer."""
    mbarrier.arrive(channel.full.index(turn.slot))
    return after(channel, turn)


@gluon.jit
def publish_copies(channel: Channel, turn: Turn) -> Turn:
    """Each thread counts as a writer when all its copies so far have landed, and does not wait."""
    async_copy.mbarrier_arrive(channel.full.index(turn.slot), increment_count=False)
    return after(channel, turn)


@gluon.jit
def receive(channel: Channel, turn: Turn) -> None:
    mbarrier.wait(channel.full.index(turn.slot), turn.lap)


@gluon.jit
def release(channel: Channel, turn: Turn) -> Turn:
    mbarrier.arrive(channel.empty.index(turn.slot))
    return after(channel, turn)
