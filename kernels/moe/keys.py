"""What tells one layer's compiled kernels from another's, and a guard that this is all of it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from dsv41_moe.kernels.plans import Family, Geometry
from dsv41_moe.kernels.refusal import Refusal


@dataclass(frozen=True)
class LayerKey:
    """Every value of a layer that is baked into a kernel. Types are by name, and empty if absent.

    The activation's numbers are not here: each launch passes its layer's own.
    """

    geometry: Geometry
    gate_up_bias: str
    down_bias: str
    expert_map: str
    betas: tuple[str, ...] = ()
    """The names of those that the activation has."""
    family: Family = "hopper"


class KeyGuard:
    """Holds each key to the baked values that it was first seen with.

    Caches go by key. One that left out a baked value would hand a layer another layer's kernel.
    """

    def __init__(self) -> None:
        self._baked: dict[Hashable, Mapping[str, object]] = {}

    def admit(self, key: Hashable, baked: Mapping[str, object]) -> bool:
        """Whether the key is new; a refusal if it is known for other values."""
        new = key not in self._baked
        first = self._baked.setdefault(key, baked)
        for name in sorted(first.keys() | baked.keys()):
            if first.get(name) != baked.get(name):
                raise Refusal(
                    f"one key was asked for {name} = {first.get(name)!r} and for "
                    f"{baked.get(name)!r}: {key}",
                    "every value that is baked into a kernel to be in its key",
                    "report this fault in dsv41-moe",
                )
        return new
