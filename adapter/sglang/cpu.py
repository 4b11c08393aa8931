"""Stand-ins that let SGLang's CUDA wheel serve where there is no GPU.

Only a process that our own commands start, or that calls `install`, has them.
"""

import sys
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _widen_dots() -> None:
    """Triton's interpreter keeps bf16 as uint16, and would multiply the bit patterns."""
    dot = interpreter.InterpreterBuilder.create_dot

    def wide(operand: Any) -> Any:
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        values = (operand.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def create_dot(builder: Any, left: Any, right: Any, *rest: Any, **options: Any) -> Any:
        return dot(builder, wide(left), wide(right), *rest, **options)

    interpreter.InterpreterBuilder.create_dot = create_dot


def install() -> None:
    from sglang.srt.layers import quantization
    from sglang.srt.utils import numa_utils

    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.mxfp4.Mxfp4Config
    # Off CUDA, a rotary embedding imports an operator from here, which the torch path never calls.
    sys.modules["vllm._custom_ops"] = mock.NonCallableMock(spec=["rotary_embedding"])
    numa_utils.init_threads_binding = mock.Mock(return_value="all")  # it wants a node for each rank
    _widen_dots()
