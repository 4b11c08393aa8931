import torch

from dsv41_moe.kernels.moe import Activation, Experts
from tests import oracle


def convert(tensors, top_k, activation=oracle.DEEPSEEK, **options):
    """Experts on a copy of the checkpoint."""
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    gated = Activation.situ(*activation[3:]) if activation[3:] else Activation(*activation)
    return Experts.from_mxfp4(**copies, top_k=top_k, activation=gated, **options)


def same_bits(first, second):
    return torch.equal(first.view(torch.int16), second.view(torch.int16))
