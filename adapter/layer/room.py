"""Memory in a checkpoint's layout, for loading new weights into a converted layer."""

from collections.abc import Callable
from weakref import ref

import torch

from dsv41_moe.adapter.layer.marks import Parts


class Room:
    """A packed tensor stands for itself if it has the checkpoint's shape, as all the large ones do.

    The others get memory that lasts as long as the engine holds it. An engine that remembers where
    it wrote therefore finds the same place at the next reload.
    """

    def __init__(self, checkpoint: Parts) -> None:
        self._forms = {key: (tensor.shape, tensor.dtype) for key, tensor in checkpoint.items()}
        self._lent: dict[str, Callable[[], torch.UntypedStorage | None]] = {}

    @torch.inference_mode(False)
    def around(self, packed: Parts) -> dict[str, torch.Tensor]:
        return {key: self._tensor(key, packed[key]) for key in self._forms}

    def _tensor(self, key: str, packed: torch.Tensor) -> torch.Tensor:
        shape, dtype = self._forms[key]
        if packed.shape == shape:
            return packed
        if (storage := self._lent.get(key, lambda: None)()) is not None:
            return torch.empty(0, dtype=dtype, device=packed.device).set_(storage).view(shape)
        tensor = torch.empty(shape, dtype=dtype, device=packed.device)
        self._lent[key] = ref(tensor.untyped_storage())
        return tensor
