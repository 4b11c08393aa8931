"""Hooks on the ways in which vLLM changes a loaded layer: weight updates, and sleep.

A layerwise update loads each layer into new tensors, and a direct one into those that it has. Both
end in our method's conversion, and then in the audit, which raises what that refused.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from dsv41_moe.adapter.drift.classes import has_class
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.layer import Obstacle, hand_over, obstacles, refusal
from dsv41_moe.adapter.vllm.method import Dsv41Method

_RELOAD = "vllm.model_executor.model_loader.reload"
_KERNEL_FORMAT = Obstacle(
    "an update in kernel format would go around its conversion",
    "a checkpoint's tensors",
    "pass is_checkpoint_format=True",
)
_BALANCED = Obstacle(
    "its weights cannot be replaced under --enable-eplb",
    "experts that stay where vLLM's loaders put them, which is where they were at start-up",
    "restart the server on the new weights, sleep at level 1, drop --enable-eplb",
)
_AROUND_LOADERS = Obstacle(
    "vLLM's loader for gpt-oss from Quark cannot fill a layerwise update",
    "a direct update",
    "restart the server with VLLM_RELOAD_MODE=direct",
)
_NO_ROOM = Obstacle(
    "the device has no memory for the new scales of a direct update",
    "a sixteenth of the experts' size to spare",
    "restart the server with VLLM_RELOAD_MODE=layerwise",
)


def hooks() -> Hooks:
    return {
        f"{_RELOAD}.lifecycle.begin_direct_reload": _begin_direct,
        f"{_RELOAD}.lifecycle.initialize_layerwise_reload": _begin_layerwise,
        f"{_RELOAD}.layerwise.materialize_layer": _materialize,
        f"{_RELOAD}.layerwise.finalize_model_weights": _finish_layerwise,
        f"{_RELOAD}.inplace.reload_weights_from_iterator": _from_iterator,
    }


def _ours(modules: Iterable[Any]) -> dict[Any, Dsv41Method]:
    methods = ((module, getattr(module, "quant_method", None)) for module in modules)
    return {
        module: method
        for module, method in methods
        if isinstance(method, Dsv41Method) and method.claimed.was_converted
    }


def _refuse_balanced(method: Dsv41Method) -> None:
    if method.moe.moe_parallel_config.enable_eplb:
        raise refusal(method.claimed.spec.name, _BALANCED)


def _begin_direct(stock: Function, model: Any) -> None:
    """Until vLLM has agreed to the update, the layers stay fit to serve."""
    layers, rooms = _ours(model.modules()), {}
    for layer, method in layers.items():
        _refuse_balanced(method)
        try:
            rooms[layer] = method.claimed.room()
        except torch.OutOfMemoryError:
            rooms.clear()
            raise refusal(method.claimed.spec.name, _NO_ROOM) from None
    for layer, method in layers.items():
        hand_over(layer, rooms[layer], method.names)
    try:
        stock(model)
    except Exception:
        for layer, method in layers.items():
            hand_over(layer, method.claimed.packed(), method.names)
        raise
    for layer, method in layers.items():
        method.claimed.reopen(rooms[layer])


def _begin_layerwise(stock: Function, model: Any, **options: Any) -> None:
    methods = _ours(model.modules()).values()
    for method in methods:
        _refuse_balanced(method)
        if method.claimed.spec.interleaved and has_class(method, "quark"):
            raise refusal(method.claimed.spec.name, _AROUND_LOADERS)
    for method in methods:
        method.claimed.suspend()
    stock(model, **options)


def _materialize(stock: Function, layer: Any, *args: Any) -> None:
    stock(layer, *args)
    for method in _ours([layer]).values():
        method.claimed.reopen({} if method.uses_meta_device else method.loadable(layer))


def _finish_layerwise(stock: Function, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    layers = [method.claimed for method in _ours(model.modules()).values()]
    for layer in layers:
        layer.resume()
    for layer in layers:
        layer.converted()


def _from_iterator(
    stock: Function, config: Any, model: Any, weights: Any, is_checkpoint_format: bool, **rest: Any
) -> None:
    if not is_checkpoint_format:
        for method in _ours(model.modules()).values():
            raise refusal(method.claimed.spec.name, _KERNEL_FORMAT)
    stock(config, model, weights, is_checkpoint_format, **rest)


def watch_sleep(worker: Any) -> None:
    """On the worker and not its class, whose module other processes have no need to import."""
    if stock := getattr(worker, "_discardable_parameters", None):
        worker._discardable_parameters = partial(_discardable, worker, stock)


def _discardable(worker: Any, stock: Function, model: Any) -> set[int]:
    """The storage that level 2 sleep drops. A layer that loses any is closed until its reload."""
    dropped: set[int] = stock(model)
    models = [each for each in (model, worker.get_draft_model()) if each is not None]
    losers = []
    for method in _ours(module for each in models for module in each.modules()).values():
        packed = method.claimed.packed()
        storage = {key: tensor.untyped_storage().data_ptr() for key, tensor in packed.items()}
        if dropped.isdisjoint(at for key, at in storage.items() if "exponents" not in key):
            dropped -= set(storage.values())  # no pattern of a checkpoint's names has exponents
        else:
            _refuse_balanced(method)
            losers.append(method.claimed)
    for layer in losers:
        layer.close(obstacles.DISCARDED)
    return dropped
