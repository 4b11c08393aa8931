"""How a launch splits a model among its ranks, and which launches would split it if it cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dsv41_moe.adapter.planning.launch import Defaults, Launch
from dsv41_moe.adapter.preflight.model import ExpertLayers
from dsv41_moe.kernels.plans import GROUP
from dsv41_moe.kernels.refusal import Refusal

_SUGGESTED_RANKS = range(1, 65)


class Split:
    """Of a model's kinds of expert layer and its attention `heads`, which are 0 if unknown."""

    def __init__(self, engine: Defaults, layers: Sequence[ExpertLayers], heads: int) -> None:
        self._engine, self._layers, self._heads = engine, layers, heads

    def _in_experts(self, launch: Launch) -> Iterator[tuple[str, str]]:
        """What was found and what is required, for each size that does not divide."""
        engine, ranks = self._engine, self._engine.expert_ranks(launch)
        if engine.groups_share_ranks and ranks % launch.data_parallel:
            found = f"--dp {launch.data_parallel} does not divide --tp {ranks}"
            yield found, f"groups of equal size, in {engine.title}"
        for layer in self._layers:
            if launch.expert_parallel:
                found = f"{ranks} ranks get {layer.experts / ranks:g} of {layer.experts} experts"
                if ranks > layer.experts:
                    yield f"{found} each", "at least one"
                elif layer.experts % ranks and not engine.uneven_experts:
                    yield f"{found} each", f"a whole number, in {engine.title}"
            elif layer.intermediate % (ranks if layer.pads_shards else ranks * GROUP):
                yield (
                    f"{ranks} ranks get {layer.intermediate / ranks:g} of the "
                    f"{layer.intermediate} intermediate columns each",
                    "a whole number" if layer.pads_shards else f"a multiple of {GROUP}",
                )

    def _in_attention(self, launch: Launch) -> Iterator[tuple[str, str]]:
        ranks = self._engine.attention_ranks(launch)
        if self._heads % ranks:
            found = f"{ranks} ranks get {self._heads / ranks:g} of {self._heads} attention heads"
            yield f"{found} each", f"a whole number, in {self._engine.title}"

    def _divides(self, launch: Launch) -> bool:
        return not (any(self._in_experts(launch)) or any(self._in_attention(launch)))

    def _remedy(self, launch: Launch) -> str:
        sizes = [str(n) for n in _SUGGESTED_RANKS if self._divides(launch._replace(ranks=n))]
        other = launch._replace(expert_parallel=not launch.expert_parallel)
        remedies = (
            (sizes, f"choose --tp among {', '.join(sizes)}"),
            (self._divides(other), "pass --ep" if other.expert_parallel else "drop --ep"),
            (launch.data_parallel > 1, "choose another --dp"),
        )
        return ", or ".join(text for helps, text in remedies if helps) or "check its config"

    def require(self, launch: Launch, *, attention: bool) -> None:
        """That the experts divide, and if asked the heads, which only the engine depends on."""
        for found, required in self._in_experts(launch):
            raise Refusal(found, required, self._remedy(launch))
        for found, required in self._in_attention(launch) if attention else ():
            raise Refusal(found, required, self._remedy(launch))


def shards(layers: ExpertLayers, ranks: int, whole_experts: bool) -> list[ExpertLayers]:
    """The layer as a rank has it. There are two kinds if whole experts do not divide evenly."""
    if whole_experts:
        counts = sorted({layers.experts // ranks, -(-layers.experts // ranks)}, reverse=True)
        return [replace(layers, experts=count) for count in counts]
    return [replace(layers, intermediate=-(-layers.intermediate // (ranks * GROUP)) * GROUP)]
