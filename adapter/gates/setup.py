"""From a command's options to a server that can be started here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dsv41_moe.adapter.engine import Engine, Serving, has_gpu, require_served
from dsv41_moe.adapter.files import as_engine_takes
from dsv41_moe.adapter.process import scratch_folder
from dsv41_moe.adapter.settings import SWITCH, Settings
from dsv41_moe.kernels.moe import Refusal

STRICT = {f"{SWITCH}_STRICT": "2"}
_DEMO_RANKS = (1, 2, 4, 8)


class Subject(NamedTuple):
    """What to serve. With no model, it is the demo's."""

    engine: Engine
    model: str | None
    ranks: int = 1
    expert_parallel: bool = False
    flags: Sequence[str] = ()


def _require_ranks(subject: Subject, gpu: bool) -> None:
    if subject.model is None and subject.ranks not in _DEMO_RANKS:
        found = f"the demo's model does not split among {subject.ranks} ranks"
        raise Refusal(found, "1, 2, 4 or 8 of them", "choose another --tp, or name a model")
    if gpu and subject.ranks > (count := torch.cuda.device_count()):
        raise Refusal(
            f"--tp is {subject.ranks}, and the GPUs here number {count}",
            "a GPU for each rank",
            f"lower --tp, or set {SWITCH}_BACKEND=reference to run on the CPU",
        )


@contextmanager
def prepared(
    subject: Subject,
    settings: Settings,
    progress: Callable[[str], None],
    *,
    tokens: int,
    graphs: bool,
) -> Iterator[Serving]:
    """For requests of up to `tokens` tokens, in CUDA graphs if there is a GPU and `graphs`."""
    _require_ranks(subject, gpu := has_gpu(settings))
    require_served(subject.engine.target, settings, progress)
    with scratch_folder() as folder:
        if subject.model is None:
            progress("Writing a tiny MXFP4 model")
            from dsv41_moe.adapter.demo.tiny import write_tiny  # transformers comes with the engine

            write_tiny(folder, subject.ranks)
        model = as_engine_takes(subject.model or str(folder))
        parallel = subject.ranks, subject.expert_parallel
        yield Serving(model, *parallel, tokens, gpu, graphs and gpu, tuple(subject.flags))
