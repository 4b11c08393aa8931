"""What a conversion needs of an engine's torch objects: its ranks' vote, and its parameters."""

from collections.abc import Mapping
from typing import Any

import torch


def on_every_rank(group: Any, condition: bool) -> bool:
    """`group` is the engine's tensor-parallel one. A process with no others has the only vote."""
    if group.world_size == 1 or not torch.distributed.is_initialized():
        return condition
    votes = torch.tensor([int(condition)], device="cpu")
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return bool(votes)


def hand_over(
    module: torch.nn.Module, packed: Mapping[str, torch.Tensor], names: Mapping[str, str]
) -> None:
    """Make the packed tensors parameters. `names` has those that take the place of another."""
    for key, tensor in packed.items():
        projection, part = key.split("_")
        name = f"{projection}_{names.get(part, part)}"
        if hasattr(module, name):
            getattr(module, name).data = tensor
        else:
            module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
