"""Refusals for tensors that the kernels would misread."""

from collections.abc import Sequence

import torch

from dsv41_moe.kernels.refusal import Refusal

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)


def require(
    name: str,
    tensor: torch.Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | None],
    device: torch.device,
) -> None:
    """Refuse a tensor of another type, shape or device. A size of None may be anything."""
    found = tensor.shape
    fits = found == shape or (
        len(found) == len(shape)
        and all(want in (None, got) for want, got in zip(shape, found, strict=True))
    )
    if not fits or tensor.dtype not in dtypes or tensor.device != device:
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise Refusal(
            f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}",
            f"{' or '.join(map(str, dtypes))} [{sizes}] on {device}",
            f"pass {name} in that form",
        )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether 16-byte accesses can walk the tensor from start to end."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is dense, or else a copy that is."""
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
