"""A layer's weights as a checkpoint has them, checked before any byte is converted."""

from functools import partial
from typing import Literal

import torch

from dsv41_moe.kernels.moe import checks, fragments, layout, mxfp4
from dsv41_moe.kernels.plans import GROUP, Geometry, Precision
from dsv41_moe.kernels.refusal import Refusal

_BYTES = (torch.uint8,)


class Checkpoint:
    """The arguments of `Experts.from_mxfp4`, known to be well formed and free of NaN scales."""

    def __init__(
        self,
        w13: torch.Tensor,
        w13_scale: torch.Tensor,
        w2: torch.Tensor,
        w2_scale: torch.Tensor,
        w13_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        *,
        top_k: int,
        interleaved: bool = False,
    ) -> None:
        self.device = device = w2.device
        checks.require("w2", w2, _BYTES, (None, None, None), device)
        experts, hidden, intermediate = w2.shape[0], w2.shape[1], 2 * w2.shape[2]
        self.geometry = Geometry(experts, hidden, intermediate, top_k, "bf16")
        rows = 2 * intermediate
        for name, tensor, dtypes, shape in (
            ("w13", w13, _BYTES, (rows, hidden // 2)),
            ("w13_scale", w13_scale, _BYTES, (rows, hidden // GROUP)),
            ("w2_scale", w2_scale, _BYTES, (hidden, intermediate // GROUP)),
            ("w13_bias", w13_bias, checks.FLOATS, (rows,)),
            ("w2_bias", w2_bias, checks.FLOATS, (hidden,)),
        ):
            if tensor is not None:
                checks.require(name, tensor, dtypes, (experts, *shape), device)
        for name, scales in (("w13_scale", w13_scale), ("w2_scale", w2_scale)):
            highest, expert = scales.amax((1, 2)).max(0)
            if highest == mxfp4.NAN_SCALE:
                raise Refusal(
                    f"{name} of expert {int(expert)} holds the byte 255, which is NaN",
                    "scale bytes from 0 to 254",
                    "fetch or quantise the checkpoint again",
                )

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return checks.dense(tensor.detach())

        self._gate_up = own(w13), own(w13_scale), None if w13_bias is None else own(w13_bias)
        self._down = own(w2), own(w2_scale), None if w2_bias is None else own(w2_bias)
        self._interleaved = interleaved
        self._spans = torch.maximum(
            layout.scale_spans(*self._gate_up[:2]), layout.scale_spans(*self._down[:2])
        ).cpu()

    def fits(self, precision: Precision) -> bool:
        """Whether that precision's kernels hold every weight exactly."""
        return int(self._spans.max()) <= layout.WINDOWS[precision].span

    def resolve(self, precision: Precision | Literal["auto"]) -> Precision:
        """The precision to run in, or a refusal if it would round a weight."""
        if precision == "auto":
            precision = "fp8" if self.fits("fp8") else "bf16"
        if precision not in layout.WINDOWS:
            raise Refusal(f"the precision is {precision!r}", "fp8, bf16 or auto", "choose one")
        if not self.fits(precision):
            span, expert = self._spans.max(0)
            raise Refusal(
                f"a row of expert {int(expert)} has scales 2**{int(span)} apart",
                f"at most 2**{layout.WINDOWS[precision].span} for exact weights in {precision}",
                "choose the precision auto or bf16"
                if self.fits("bf16")
                else "fetch or quantise the checkpoint again",
            )
        return precision

    def pack(self, precision: Precision) -> tuple[layout.Projection, layout.Projection]:
        """Convert both projections in place, which uses the checkpoint up."""
        pair_rows = partial(fragments.pair_rows, interleaved=self._interleaved)
        gate_up = layout.pack(*self._gate_up, precision, pair_rows)
        return gate_up, layout.pack(*self._down, precision)
