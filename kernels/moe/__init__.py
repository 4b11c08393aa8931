"""A routed-expert layer on MXFP4 weights: tensors in, tensors out."""

from dsv41_moe.kernels.moe.activation import Activation
from dsv41_moe.kernels.moe.call import Stages
from dsv41_moe.kernels.moe.checkpoint import Checkpoint
from dsv41_moe.kernels.moe.devices import Backend, has_kernels
from dsv41_moe.kernels.moe.experts import Experts
from dsv41_moe.kernels.moe.keys import LayerKey
from dsv41_moe.kernels.moe.workspace import Workspace
from dsv41_moe.kernels.refusal import Refusal

__all__ = [
    "Activation",
    "Backend",
    "Checkpoint",
    "Experts",
    "LayerKey",
    "Refusal",
    "Stages",
    "Workspace",
    "has_kernels",
]
