"""MXFP4 as checkpoints store it.

A weight is a 4-bit E2M1 code, two to a byte with the first in the low nibble. Each group of 32
along a row shares a scale byte s, which means 2**(s - 127).
"""

import torch

from dsv41_moe.kernels.plans import GROUP

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SCALE_BIAS = 127
NAN_SCALE = 255


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """uint8 [..., C/2] codes and [..., C/32] scales as float32 [..., C]."""
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], -1)
    groups = torch.nn.functional.embedding(codes.int(), pairs).view(*scales.shape, GROUP)
    return groups.mul_(scales.view(torch.float8_e8m0fnu).float().unsqueeze(-1)).flatten(-2)


def quantize(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest codes for [..., C] weights, under the smallest scales that clip none."""
    groups = weights.float().unflatten(-1, (-1, GROUP))
    peaks = groups.abs().amax(-1, keepdim=True)
    exponents = (peaks / MAGNITUDES[-1]).log2().ceil().clamp(min=-SCALE_BIAS)
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=weights.device)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    nibbles = torch.bucketize(groups.abs() / exponents.exp2(), midpoints) + 8 * (groups < 0)
    low, high = nibbles.to(torch.uint8).flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return low | high << 4, (exponents.squeeze(-1) + SCALE_BIAS).to(torch.uint8)
