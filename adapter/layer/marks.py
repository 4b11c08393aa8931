"""Bytes planted for a loader to overwrite: engines do not notice weights left unfilled."""

from collections.abc import Iterator, Mapping

import torch

from dsv41_moe.adapter.layer.claim import LayerSpec
from dsv41_moe.adapter.layer.obstacles import Obstacle
from dsv41_moe.kernels.moe.mxfp4 import NAN_SCALE

Parts = Mapping[str, torch.Tensor]
"""A layer's tensors, under the keys of `Experts.tensors()`, be they packed or a checkpoint's."""

# A group of codes can be anything, so its mark is 16 arbitrary bytes.
_MARKS = {
    "residuals": ("scales", (NAN_SCALE,)),
    "codes": ("weights", tuple(b"dsv41-moe:unread")),
    "bias": ("biases", (0xFF,) * 4),  # NaN, as a float of any width
}


def _places(spec: LayerSpec, parts: Parts) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The start of every expert in each projection, which no shard's padding covers."""
    if not spec.from_checkpoint:
        return
    up_row = 1 if spec.interleaved else spec.intermediate
    for part, (noun, mark) in _MARKS.items():
        for projection, prefix, row in (
            ("gate", "w13", 0),
            ("up", "w13", up_row),
            ("down", "w2", 0),
        ):
            if (tensor := parts.get(f"{prefix}_{part}")) is not None:
                place = tensor.data[:, row : row + 1].flatten(1).view(torch.uint8)[:, : len(mark)]
                yield f"{projection} {noun}", place, place.new_tensor(mark[: place.shape[1]])


def plant(spec: LayerSpec, parts: Parts) -> None:
    for _, place, mark in _places(spec, parts):
        place.copy_(mark)


def survivors(spec: LayerSpec, parts: Parts) -> Iterator[Obstacle]:
    for what, place, mark in _places(spec, parts):
        if missing := (place == mark).all(1).nonzero().flatten().tolist():
            yield Obstacle(
                f"the {what} of {len(missing)} of its {len(place)} experts, from "
                f"expert {missing[0]} on this rank, were never loaded or are NaN",
                "a checkpoint that has every expert tensor, under the name the model expects",
                "check the checkpoint's tensor names and that it is complete",
            )
