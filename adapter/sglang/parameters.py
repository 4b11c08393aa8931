"""The parameters that SGLang's loaders fill, under the names and types of each format."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from dsv41_moe.adapter.layer import LayerSpec, hand_over
from dsv41_moe.kernels.plans import GROUP

_UNIT_SCALE = 127
_PROJECTIONS = "w13", "w2"


def _register(layer: Any, name: str, tensor: torch.Tensor, loader: Callable[..., None]) -> Any:
    parameter: Any = torch.nn.Parameter(tensor, requires_grad=False)
    parameter.weight_loader, parameter.quant_method = loader, "block"
    layer.register_parameter(name, parameter)
    return parameter


def _pass_on(codes: Any, _: Any, *args: Any, **kwargs: Any) -> None:
    codes.weight_loader(codes, *args, **kwargs)


class Storage(NamedTuple):
    """How a format's tensors reach a layer. A loader's copy converts values, so types matter."""

    scale: str = "weight_scale"
    code_dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype = torch.uint8
    other_name: str | None = None
    """Of the codes. Some models' loaders rename it, and others look for it or drop the tensor."""

    def create(self, layer: Any, spec: LayerSpec, loader: Callable[..., None]) -> None:
        for projection, rows, columns in (
            ("w13", 2 * spec.intermediate, spec.hidden),
            ("w2", spec.hidden, spec.intermediate),
        ):
            size = spec.experts, rows
            zeros = torch.zeros(*size, columns // 2, dtype=self.code_dtype)
            ones = torch.full((*size, columns // GROUP), _UNIT_SCALE, dtype=torch.uint8)
            codes = _register(layer, f"{projection}_weight", zeros, loader)
            _register(layer, f"{projection}_{self.scale}", ones.view(self.scale_dtype), loader)
            if layer.with_bias:
                bias = torch.zeros(size, dtype=torch.bfloat16)
                _register(layer, f"{projection}_weight_bias", bias, loader)
            if self.other_name:
                name, empty = f"{projection}_{self.other_name}", zeros.new_empty(spec.experts, 0)
                _register(layer, name, empty, partial(_pass_on, codes))

    def weights(self, layer: Any) -> dict[str, torch.Tensor]:
        """w13, its scales, w2 and its scales, as bytes and under the keys of the packed tensors."""
        return {
            f"{projection}_{part}": getattr(layer, f"{projection}_{name}").data.view(torch.uint8)
            for projection in _PROJECTIONS
            for part, name in (("codes", "weight"), ("residuals", self.scale))
        }

    def biases(self, layer: Any) -> list[torch.Tensor | None]:
        return [getattr(layer, f"{projection}_weight_bias", None) for projection in _PROJECTIONS]

    def packed_names(self) -> dict[str, str]:
        """The packed tensors that take the place of a checkpoint's."""
        return {"codes": "weight", "residuals": self.scale, "bias": "weight_bias"}

    def lend(self, layer: Any, room: Mapping[str, torch.Tensor]) -> None:
        """Point a converted layer's parameters at memory in the checkpoint's layout."""
        dtypes = {"codes": self.code_dtype, "residuals": self.scale_dtype}
        typed = {
            key: tensor.view(dtypes.get(key.partition("_")[2], tensor.dtype))
            for key, tensor in room.items()
        }
        hand_over(layer, typed, self.packed_names())


MXFP4 = Storage()
IN_FP8_CHECKPOINT = Storage("weight_scale_inv", torch.int8, torch.float8_e8m0fnu)
COMPRESSED_TENSORS = Storage(other_name="weight_packed")
