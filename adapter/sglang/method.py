"""Our quantisation method: the parameters that SGLang's loaders fill, in front of our kernels."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from threading import Lock
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPNormalCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from dsv41_moe.adapter.layer import Layer, Obstacle, hand_over, marks, obstacles, on_every_rank
from dsv41_moe.adapter.sglang import calls
from dsv41_moe.adapter.sglang.parameters import Storage
from dsv41_moe.kernels.refusal import Refusal

_DISCARDED = obstacles.DISCARDED._replace(
    remedy="send a whole update, restart the server with --enable-weights-cpu-backup"
)


class Dsv41Method(FusedMoEMethodBase):
    """Behind SGLang's standard dispatcher, which gives every rank all the rows.

    An update may leave any layer out, so a layer is reopened only when a loader writes to it.
    """

    fuse_routed_scaling_factor_in_topk = True

    def __init__(self, claimed: Layer, storage: Storage) -> None:
        self.claimed, self._storage = claimed, storage
        self.turned_down: Refusal | None = None
        self._loading, self._lock = True, Lock()
        self._left_over = False
        self._checksums: list[int] | None = None
        self._map: torch.Tensor | None = None

    def create_weights(self, layer: Any, *_: Any, weight_loader: Any, **__: Any) -> None:
        spec, features = self.claimed.spec, get_exec().features
        self._storage.create(layer, spec, partial(self._load, layer, weight_loader))
        if get_model().load_format != "dummy":
            marks.plant(spec, self._storage.weights(layer))
        self._backed_up = features.enable_weights_cpu_backup or (
            layer.is_draft and features.enable_draft_weights_cpu_backup
        )

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.runner = MoeRunner(calls.Dsv41Core.runner_backend, moe_runner_config)

    def _load(self, layer: Any, write: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with self._lock:  # loaders write from several threads
            if self._left_over or not self._loading:
                room = self.claimed.room()
                self.claimed.reopen(room)
                self._storage.lend(layer, room)
                self._loading, self._left_over = True, False
        write(*args, **kwargs)

    def restore_weights_before_loading(self, layer: Any) -> None:
        """An update begins. Some transports write to a parameter's memory, with no loader."""
        # What an unfinished update wrote must not make up for what this one lacks.
        self._left_over = self._loading and self.claimed.was_converted
        self._checksums = self._sums() if self.claimed.is_ready else None

    def _sums(self) -> list[int]:
        words = (tensor.flatten().view(torch.int64) for tensor in self.claimed.packed().values())
        return torch.stack([each.sum() for each in words]).tolist()

    def process_weights_after_loading(self, layer: Any) -> None:
        before, self._checksums = self._checksums, None
        try:
            if self._loading:
                self._convert(layer)
            elif before is not None and before != self._sums():
                self.close(obstacles.RELOADING)
                self.claimed.converted()
        except Refusal as error:
            self.turned_down = copy(error)  # less its frames
            raise

    def _convert(self, layer: Any) -> None:
        if self.claimed.was_converted:
            self._loading = False  # if it is refused, the next update starts afresh
        else:
            self._set_up_dispatch(layer)
        packed = self.claimed.convert(
            list(self._storage.weights(layer).values()),
            self._storage.biases(layer),
            self._map,
            partial(on_every_rank, get_parallel().tp_group),
        )
        hand_over(layer, packed, self._storage.packed_names())
        calls.enlist(self.claimed, layer.w13_weight)
        self._loading = False

    def _set_up_dispatch(self, layer: Any) -> None:
        """Our sort looks ids up as it goes, where the dispatcher would launch four kernels."""
        layer.dispatcher.skip_local_expert_mapping = True
        every_id = range(layer.num_experts)
        self._map_ids(layer, map(layer._map_global_expert_id_to_local_expert_id, every_id))

    def _map_ids(self, layer: Any, local: Iterable[int]) -> None:
        """`local` has, for each id that the dispatcher can give, its expert on this rank or -1."""
        if layer.moe_ep_size > 1:
            self._local = torch.tensor(list(local), dtype=torch.int32, device="cpu")
            self._map = self._local.to(layer.w2_weight.device, copy=True)

    @torch.inference_mode()
    def wake(self) -> None:
        """The memory saver has given back, at the same addresses, what loading allocated."""
        if self._map is not None:
            self._map.copy_(self._local)
        if self.claimed.was_converted and not self._backed_up:
            self.close(_DISCARDED)

    def close(self, obstacle: Obstacle) -> None:
        """Until an update has filled the whole layer."""
        self.claimed.close(obstacle)
        self._loading = False

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.runner.run(dispatch_output, layer)


class Dsv41DeepEPMethod(Dsv41Method):
    """Behind DeepEP's normal mode, which gives a rank the rows that have an expert on it.

    Their ids are local or -1. It sends each row's weighted sum back, and adds up the ranks'.
    """

    def _set_up_dispatch(self, layer: Any) -> None:
        layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16"})
        layer.deprecate_flag = True  # or DeepEPMoE would go around its method
        # A map of the usual size gives the layer the plans of any expert-parallel rank.
        own = layer.num_local_experts
        self._map_ids(layer, [*range(own), *[-1] * (layer.num_experts - own)])

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        total = calls.routed_sum(layer, dispatch_output.hidden_states, dispatch_output, layer)
        return DeepEPNormalCombineInput(
            total, dispatch_output.topk_ids, dispatch_output.topk_weights
        )


def method_of(module: Any) -> Dsv41Method | None:
    """Of a layer that is ours."""
    method = getattr(module, "quant_method", None)
    return method if isinstance(method, Dsv41Method) else None
