"""Networks with many weights and almost no computation, so that a round measures only overhead."""

from collections.abc import Iterable

import torch
from torch import nn

from fedseg.support.devices import to_channels_last

MILLION = 1_000_000


class DummyNetwork(nn.Conv3d):
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__(4, 3, 1)
        self.dummy_weights = nn.ParameterList(tensors)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Give every weight a gradient, and so a momentum buffer that its client must store."""
        first_values = [_flatten_in_memory_order(tensor)[0] for tensor in self.dummy_weights]
        return super().forward(images) + 1e-9 * torch.stack(first_values).sum()


def _flatten_in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view, so that the gradient has the strides of `tensor`, as for a convolution."""
    return tensor if tensor.ndim == 1 else tensor.movedim(1, -1).view(-1)


def build_small() -> nn.Module:
    return DummyNetwork(torch.ones(MILLION) for _ in range(25))


def build_large() -> nn.Module:
    return DummyNetwork(torch.ones(MILLION) for _ in range(94))


def build_convolutions() -> nn.Module:
    """Build 94M weights as channels-last kernels of nnUnetFormer's most common shape."""
    kernels = [to_channels_last(torch.ones(512, 512, 3, 3, 3)) for _ in range(13)]
    return DummyNetwork([*kernels, torch.ones(2 * MILLION)])
