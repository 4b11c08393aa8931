"""Stand-ins over gloo for the libraries under vLLM's all-to-all backends, which need GPUs.

vLLM's own classes drive them. What they hand over follows those classes' comments, and is as
unkind as that allows: padding rows and their weights are NaN.
"""

import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed import get_ep_group
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import all2all_utils

_DONE = SimpleNamespace(event=None)


class Exchange:
    """Sends each token to the ranks that have one of its experts, and sums what they return."""

    def __init__(self, experts):
        self.group = get_ep_group()
        self.share = experts // self.group.world_size
        self.first = self.share * self.group.rank_in_group

    def send(self, x, ids, weights, padding):
        sent = [None] * self.group.world_size
        torch.distributed.all_gather_object(sent, (x, ids, weights), self.group.cpu_group)
        self.sizes = [len(each[0]) for each in sent]
        x, ids, weights = map(torch.cat, zip(*sent, strict=True))
        self.rows = (ids // self.share == self.group.rank_in_group).any(1).nonzero().flatten()
        return [
            torch.nn.functional.pad(each[self.rows], (0, 0, 0, padding), value=value)
            for each, value in ((x, torch.nan), (ids, -1), (weights, torch.nan))
        ]

    def bring_back(self, outputs):
        whole = torch.zeros(sum(self.sizes), outputs.shape[1])
        whole[self.rows] = outputs[: len(self.rows)].float()
        torch.distributed.all_reduce(whole, group=self.group.cpu_group)
        return whole.split(self.sizes)[self.group.rank_in_group].bfloat16()


class DeepEp(Exchange):
    """Its ids are int64 and this rank's own, and it moves rows 512 bytes at a time."""

    capture, num_max_tokens_per_rank = None, 1 << 10

    def get_dispatch_layout(self, **_):
        return [None] * 5

    def dispatch(self, x, topk_idx, topk_weights, **options):
        assert (topk_idx.dtype, x.dtype, x[0].nbytes % 512) == (torch.int64, torch.bfloat16, 0)
        elastic = "do_expand" in options
        x, ids, weights = self.send(x, topk_idx, topk_weights, 5 * elastic)
        ids = (ids - self.first).where(ids // self.share == self.group.rank_in_group, -1)
        handle = SimpleNamespace(
            psum_num_recv_tokens_per_scaleup_rank=torch.tensor([len(self.rows)])
        )
        return x, ids, weights, *([] if elastic else [[0] * self.share]), handle, _DONE

    def combine(self, x, **_):
        return self.bring_back(x), None, _DONE


class FlashInfer(Exchange):
    def dispatch(self, x, ids, weights, **_):
        x, ids, weights = self.send(x, ids, weights, 5)
        return SimpleNamespace(
            hidden_states=x, hidden_states_scale=None, topk_ids=ids, topk_weights=weights
        )

    def combine(self, outputs, output):
        return output.copy_(self.bring_back(outputs))


def _global_ids(ids, _, offset, experts):
    """vLLM does this in Triton."""
    return (ids + offset).where(ids >= 0, -1)


@contextmanager
def under(backend, experts, data_parallel):
    group, sided = get_ep_group(), "One" if "one_sided" in backend else "Two"
    manager = mock.Mock(
        __class__=getattr(all2all, f"FlashInferNVLink{sided}SidedManager"),
        rank=group.rank_in_group,
        world_size=group.world_size,
        dp_world_size=data_parallel,
    )
    manager.get_handle.return_value = DeepEp(experts)
    manager.get_communication.return_value = FlashInfer(experts)
    sys.modules["deep_ep"] = mock.MagicMock()
    package = "vllm.model_executor.layers.fused_moe.prepare_finalize"
    first, second = (import_module(f"{package}.deepep_{name}") for name in ("ht", "v2"))
    with ExitStack() as stack:
        for owner, name, value in (
            (group.device_communicator, "all2all_manager", manager),
            (all2all_utils, "DeepEPHTPrepareAndFinalize", first.DeepEPHTPrepareAndFinalize),
            (all2all_utils, "DeepEPV2PrepareAndFinalize", second.DeepEPV2PrepareAndFinalize),
            (all2all_utils, "flashinfer_one_sided_dispatch_layout", mock.Mock()),
            (second, "_globalize_recv_topk_idx", _global_ids),
            (FlashInfer, "get_combine_input_buffer", lambda *_: torch.empty(0)),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield
