"""Fragment order: where each bit of a weight lies, so that a thread decodes what it multiplies.

A panel of 64 rows by a group of 32 columns is what a warpgroup's 128 threads hold of a tensor
core's register operand. Thread `32 * warp + 4 * row + quarter` holds eight columns of row
`16 * warp + row`, and the same eight of the row eight below. In fragment order those are two
adjacent 32-bit words, threads follow one another, then the groups of a panel, then the panels.
Scale bytes are in the same order, less the `quarter`.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch

from dsv41_moe.kernels.plans import GROUP, PANEL, Precision

_ROW_AXES = (4, 2, 8)  # warp, upper or lower eight rows, row
_CODE_ORDER = (0, 4, 1, 3, 6, 2, 5, 7)  # panel, group, warp, row, quarter, half, run, byte
_SCALE_ORDER = (0, 4, 1, 3, 2)  # panel, group, warp, row, half


@dataclass(frozen=True)
class WordLayout:
    """A thread's word, for one type of operand. `pipeline/decode.py` relies on it."""

    run: int
    """Adjacent columns that share an operand register."""
    bits: tuple[tuple[int, ...], ...]
    """For each of the eight weights, where its mantissa, two exponent bits and sign lie."""

    def shuffle(self, words: torch.Tensor, *, inverse: bool = False) -> torch.Tensor:
        """Move the bits of eight plain nibbles to their places, or back."""
        masks: dict[int, int] = defaultdict(int)
        for plain, placed in enumerate(bit for weight in self.bits for bit in weight):
            source, target = (placed, plain) if inverse else (plain, placed)
            masks[target - source] |= 1 << target
        result = torch.zeros_like(words)
        for shift, mask in masks.items():
            moved = words << shift if shift >= 0 else words >> -shift
            result |= moved.bitwise_and_(mask - 2**32 if mask >= 2**31 else mask)
        return result


WORD_LAYOUTS: dict[Precision, WordLayout] = {
    # Magnitudes stay in their nibbles, to index a table. The first register's signs are the top
    # bits of the four bytes; the second's get there by a shift of four.
    "fp8": WordLayout(
        run=4,
        bits=tuple(
            (4 * weight, 4 * weight + 1, 4 * weight + 2, sign)
            for weight, sign in enumerate((7, 15, 23, 31, 3, 11, 19, 27))
        ),
    ),
    # A register has two weights, sixteen bits apart. Three registers reach bf16's bits 6, 7, 8 and
    # 15 by a rotation of 0, 3 or 6; the fourth is gathered from what is left.
    "bf16": WordLayout(
        run=2,
        bits=tuple(
            tuple((bit + half) % 32 for bit in bits)
            for bits in ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3))
            for half in (0, 16)
        ),
    ),
}


def _reorder(
    data: torch.Tensor, axes: tuple[int, ...], order: tuple[int, ...], inverse: bool
) -> torch.Tensor:
    if inverse:
        axes = tuple(axes[axis] for axis in order)
        order = tuple(order.index(axis) for axis in range(len(order)))
    return data.reshape(axes).permute(order).reshape(data.shape)


def order_codes(
    codes: torch.Tensor, precision: Precision, *, inverse: bool = False
) -> torch.Tensor:
    """uint8 [..., rows, C/2] codes in fragment order, or back; rows are a multiple of 64."""
    layout = WORD_LAYOUTS[precision]
    groups = 2 * codes.shape[-1] // GROUP
    panels = codes.numel() // codes.shape[-1] // PANEL
    axes = (panels, *_ROW_AXES, groups, 8 // layout.run, 4, layout.run // 2)

    def shuffle(data: torch.Tensor) -> torch.Tensor:
        return layout.shuffle(data.view(torch.int32), inverse=inverse).view(torch.uint8)

    if inverse:
        return _reorder(shuffle(codes), axes, _CODE_ORDER, inverse)
    return shuffle(_reorder(codes, axes, _CODE_ORDER, inverse))


def order_scales(scales: torch.Tensor, *, inverse: bool = False) -> torch.Tensor:
    """[..., rows, C/32] scale bytes in fragment order, or back."""
    groups = scales.shape[-1]
    axes = (scales.numel() // groups // PANEL, *_ROW_AXES, groups)
    return _reorder(scales, axes, _SCALE_ORDER, inverse)


def pair_rows(data: torch.Tensor, *, interleaved: bool = False) -> torch.Tensor:
    """[E, 2N, ...] rows as eight gates, their eight ups, and so on: each pair in one thread.

    The rows come as N gates and then N ups, or as gate, up, gate, up if `interleaved`.
    """
    if interleaved:
        return torch.unflatten(data, 1, (-1, 8, 2)).transpose(2, 3).flatten(1, 3)
    return torch.unflatten(data, 1, (2, -1, 8)).transpose(1, 2).flatten(1, 3)


def split_pairs(outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The gate and up halves of [..., 2N] outputs of rows in `pair_rows` order."""
    gate, up = outputs.unflatten(-1, (-1, 2, 8)).unbind(-2)
    return gate.flatten(-2), up.flatten(-2)
