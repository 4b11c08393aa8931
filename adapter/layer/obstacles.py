"""Why a layer cannot be ours, worded alike for every engine."""

from collections.abc import Iterator
from typing import NamedTuple

from dsv41_moe.adapter.settings import SWITCH


class Obstacle(NamedTuple):
    """The three parts of a refusal."""

    found: str
    required: str
    remedy: str = ""


FROM_CHECKPOINT = "load the model from its checkpoint, with no --load-format flag"
RELOADING = Obstacle(
    "its weights are being loaded a second time, over the converted ones",
    "a checkpoint's tensors, in an update that the engine begins and finishes",
    "send such an update, restart the server on the new weights",
)
HALF_LOADED = Obstacle(
    "its weights are being reloaded, and the update has not finished",
    "a finished update before the next request",
    "send a whole update",
)
DISCARDED = Obstacle(
    "its weights were discarded by a sleep, and have not been reloaded",
    "a finished update between waking and the next request",
    "send a whole update",
)
TOO_WIDE_NOW = Obstacle(
    "it has run in fp8 since start-up, and a row's new scales are too far apart for that",
    "new weights that the layer's precision keeps exact",
    f"send other weights, restart the server with {SWITCH}_PRECISION=bf16",
)
UNCONVERTED = Obstacle(
    "its weights reached our kernels unconverted",
    "weights that went through the engine's post-load step, and were not replaced since",
    FROM_CHECKPOINT,
)
OTHER_FORMAT = Obstacle(
    "its experts are not MXFP4",
    f"every expert layer on our kernels, under {SWITCH}_STRICT=2",
    f"unset {SWITCH}_STRICT",
)
OWN_SWIGLU = Obstacle("its SwiGLU has an alpha or beta of its own", "SwiGLU with a limit at most")


def mode(name: str, remedy: str) -> Obstacle:
    return Obstacle(f"it is set up with {name}", "a mode that our kernels serve", remedy)


def modes(*table: tuple[object, str, str]) -> Iterator[Obstacle]:
    """For each mode that is on. A row is whether it is, its name, and how to turn it off."""
    return (mode(name, remedy) for active, name, remedy in table if active)


def uncovered(rows: str) -> Obstacle:
    return Obstacle(
        f"its graphs of {rows} rows have no plan of their own",
        f"a plan for each graph, under {SWITCH}_STRICT=2",
        f"unset {SWITCH}_GRAPH_BS, raise {SWITCH}_SCRATCH_MB",
    )


def activation(name: str) -> Obstacle:
    return Obstacle(f"its activation is {name}", "SwiGLU, gpt-oss's kind of it, or SiTU")


def foreign_format(engine: str, holder: object, backend_flag: str) -> Obstacle:
    """Of MXFP4 experts that a method or module of another kind would run."""
    return Obstacle(
        f"{engine} would run its MXFP4 experts through {type(holder).__name__}",
        f"a checkpoint that docs/support.md lists, on {engine}'s ordinary expert layer",
        f"serve such a checkpoint with no {backend_flag} flag",
    )
