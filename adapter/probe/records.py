"""What a command and its probes send one another, over a socket in a private folder."""

import hashlib
import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

SOCKET_VARIABLE = "DSV41_PROBE_SOCKET"
MAX_ROWS = 64
"""Of a step, that a probe keeps."""
Tapped = dict[str, torch.Tensor]
"""Of an expert layer: `input`, `logits` and `output` as the engine has them, `ids`, `weights` and
`ours` as our kernels do, and `partial` and `joined` on either side of the sum over ranks."""


class Order(NamedTuple):
    """What to do in the steps of the next request."""

    answers: list[int]
    """The token that each step is made to give."""
    record: bool = True
    fault: tuple[int, str] | None = None
    """The step, from the second on, and the layer in which to send an id that names no expert."""


class Step(NamedTuple):
    tokens: list[int]
    positions: list[int]
    logits: str
    """A digest."""
    finite: bool
    cache: str
    """A digest of what has been written to the attention cache, wherever it lies."""
    layers: dict[str, Tapped]


class Walk(NamedTuple):
    """What one rank did for one request."""

    steps: list[Step]
    joins: int
    eager_calls: int
    """Calls that came through Python, and not from a graph."""


class Layout(NamedTuple):
    """A rank, as it really runs."""

    rank: int
    ranks: int
    device: str
    experts: int
    routed_experts: int
    intermediate: int
    vocabulary: int
    cache_heads: int
    """Of all ranks. With fewer than there are ranks, neighbours hold the same cache."""
    shared_experts: bool


def digest(*tensors: torch.Tensor) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


def send(link: Connection, message: object) -> None:
    """By value: a connection's own pickler would share a tensor's memory."""
    link.send_bytes(pickle.dumps(message))


def receive(link: Connection) -> Any:
    return pickle.loads(link.recv_bytes())
