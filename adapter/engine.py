"""What our commands need of a serving engine."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch

from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.target import Target
from dsv41_moe.adapter.settings import SWITCH, Settings, enabled, read_settings
from dsv41_moe.adapter.status import LayerReport, ModelReport, RankReport
from dsv41_moe.kernels.moe import has_kernels
from dsv41_moe.kernels.plans import Precision
from dsv41_moe.kernels.refusal import Refusal

ON_A_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    f"{SWITCH}_BACKEND": "reference",
    "OMP_WAIT_POLICY": "PASSIVE",  # each rank has a thread for every core, and idle ones would spin
}
"""The variables under which any engine runs with no GPU."""
SELF_CONTAINED = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TIKTOKEN_ENCODINGS_BASE": os.devnull,  # or serving gpt-oss downloads Harmony's vocabulary
}
"""The variables under which any engine keeps to this host, but for a model that it must fetch."""


def has_gpu(settings: Settings) -> bool:
    """Whether a command runs its engine on our tuned kernels, and not on the CPU."""
    return settings.backend != "reference" and has_kernels(torch.device("cuda"))


def require_served(target: Target, settings: Settings, progress: Callable[[str], None]) -> None:
    """Refuse what an engine's workers would only log, and warn if our kernels will not run."""
    if not enabled():
        raise Refusal(f"{SWITCH} turns the plugin off", "the plugin on, to try it", "unset it")
    Inspection(target, settings).verify()
    if not has_gpu(settings):
        asked = settings.backend == "reference"
        why = f"{SWITCH}_BACKEND is set" if asked else "No GPU for our kernels"
        progress(f"{why}: using the slow reference backend, on the CPU")


def where_it_runs() -> dict[str, bool]:
    """In an engine's process: whether it has a `gpu`, and whether it can capture `graphs`."""
    gpu = os.environ.get("TRITON_INTERPRET") != "1"
    return {"gpu": gpu, "graphs": gpu and read_settings().backend != "reference"}


class Generation(NamedTuple):
    tokens: list[int]
    prompt_logprobs: list[float]
    """Of each token of the prompt but the first."""
    ranks: list[ModelReport]


class Serving(NamedTuple):
    """A server for one request at a time, of at most `tokens` tokens."""

    model: str
    ranks: int
    expert_parallel: bool
    tokens: int
    gpu: bool
    graphs: bool
    flags: tuple[str, ...] = ()
    """The engine's own, which come last."""

    @property
    def splits_experts(self) -> bool:
        return self.expert_parallel and self.ranks > 1


Family = Literal["deepseek", "deepseek-v4", "gpt-oss", "plain"]


@dataclass(frozen=True)
class LayerShape:
    """An expert layer outside any model. The family decides the format and the activation."""

    family: Family
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    routed_scale: float = 1.0
    """The engine multiplies the layer's output by it."""
    shares: int = 1
    """Above 1, a lone process plays the first of this many expert-parallel ranks."""

    @property
    def trained_with_fp8(self) -> bool:
        return self.family.startswith("deepseek")

    def own(self) -> "LayerShape":
        """The experts that this process holds, which are the first, as a layer of their own."""
        return replace(self, experts=-(-self.experts // self.shares), shares=1)


class Rank(NamedTuple):
    """One of the processes that share a layer. They meet in an empty folder."""

    folder: Path
    number: int = 0
    ranks: int = 1
    expert_parallel: bool = False


class Weights(NamedTuple):
    """A layer's checkpoint tensors, as `Experts.from_mxfp4` takes them: gates, and then ups."""

    w13: torch.Tensor
    w13_scale: torch.Tensor
    w2: torch.Tensor
    w2_scale: torch.Tensor
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None


class Routed(NamedTuple):
    """The inputs of one call. The top-k of the logits, under a softmax, give ids and weights."""

    tokens: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    logits: torch.Tensor


class Ours(Protocol):
    """Our converted layer, with none of the engine around it."""

    def run(
        self, tokens: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor: ...

    def report(self) -> LayerReport: ...


class LoadedLayer(NamedTuple):
    kernels: str
    """Their name."""
    bind: Callable[[Routed], Callable[[], torch.Tensor]]
    """Does whatever must not be timed, and returns the call of this rank's experts."""
    whole: Callable[[Routed], torch.Tensor]
    """The engine's own call: its router, the experts, and the sum over ranks."""
    weight_bytes: int
    ours: Ours | None
    tuning: Callable[[], AbstractContextManager[object]] = nullcontext
    """A call inside it lets stock kernels tune themselves, as they would in a server."""

    @property
    def precision(self) -> str:
        """Of our activations; empty for stock kernels."""
        return self.ours.report().precision if self.ours else ""


class Peer(NamedTuple):
    """Kernels that an engine has for MXFP4 experts, but must be asked for."""

    backend: str
    """The engine's name for them."""
    package: str = ""
    """What they need beside the engine."""
    variables: Mapping[str, str] = {}
    note: str = ""
    """What the variables change."""
    prebuilt_only: Mapping[str, str] = {}
    """More variables, under which they fail at once rather than build for many minutes."""

    def installed(self) -> bool:
        return not self.package or find_spec(self.package) is not None


class WholeModel(Protocol):
    """An engine that runs in this process."""

    vocabulary: int

    def complete(self, prompts: Sequence[list[int]], count: int) -> None:
        """Sample `count` tokens for each prompt, in one batch. A prompt decides its own seed."""

    def kernels(self) -> list[str]:
        """The name of each expert layer's."""

    def reports(self) -> list[RankReport]:
        """Empty with the plugin off."""

    def loads(self, prompts: Sequence[list[int]]) -> list[list[int]]:
        """For each layer, how many tokens of one prefill go to each expert. It comes last."""


class Batching(NamedTuple):
    """An engine for timing whole steps."""

    model: str
    dummy_weights: bool
    requests: int
    request_tokens: int
    batch_tokens: int
    flags: tuple[str, ...] = ()
    """The engine's own, which come last."""


class Engine(Protocol):
    """An engine's driver. The methods from `generate` on need a process with its environment."""

    name: str
    target: Target

    def environment(self, *, gpu: bool) -> dict[str, str]:
        """Variables for a process that runs the engine; a refusal if it is not installed."""

    def probed_server(self, serving: Serving) -> list[str]:
        """A module and its flags, which start the engine's server with a probe in each rank."""

    def completion(self, prompt: list[int], count: int, salt: str) -> tuple[str, object]:
        """The path and the body of a request that streams `count` greedy tokens."""

    def read_event(self, event: Any, tokens: int) -> tuple[int, str]:
        """After an event of a stream that had `tokens`, how many it has, and any error."""

    def peers(self, precision: Precision) -> dict[str, Peer]:
        """By name. None takes coarser activations than this precision."""

    def model_runner(self) -> Callable[[Batching], WholeModel]:
        """What starts a whole model, in a process with the engine's environment; or a refusal."""

    def generate(self, model: Path, prompt: Sequence[int], count: int) -> Generation:
        """Start the engine on a model, and take `count` greedy tokens from it."""

    def single_layers(self, max_tokens: int, rank: Rank) -> AbstractContextManager[object]:
        """The state that the engine's layers need to be built and called with no model."""

    def load_layer(
        self, shape: LayerShape, weights: Weights, settings: Settings | None, backend: str = "auto"
    ) -> LoadedLayer:
        """The engine's own layer: on our kernels under `settings`, or if None on its `backend`."""
