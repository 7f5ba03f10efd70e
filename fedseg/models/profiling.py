"""Count a network's parameters and operations per patch: exactly, and by the rules of Guo et al. 2023, Table 1."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedseg.models.model_file import ModelMetadata

_NORMS = (nn.BatchNorm3d, nn.InstanceNorm3d, nn.GroupNorm, nn.LayerNorm)
# BatchNorm rejects a single value per channel.
_BATCH_SIZE = 2
_FLOPS_PER_MULTIPLY_ADD = 2


@dataclass(frozen=True)
class NetworkProfile:
    """A network's size and cost per patch. `params_m` and `flops_g` follow the paper's rules."""

    parameter_count: int
    multiply_adds: int
    """The count for convolutions, linear layers and attention."""
    params_m: float
    """Parameters without position embeddings, in units of 2^20."""
    flops_g: float
    """Operations by the rules of the thop package, in units of 2^30."""


def profile_network(metadata: ModelMetadata) -> NetworkProfile:
    """Profile one forward pass of the network of `metadata`, on the meta device."""
    network = metadata.build_meta_network().to("meta")
    costs = []
    for module in network.modules():
        module.register_forward_hook(lambda layer, _, output: costs.append(_count_thop_flops(layer, output)))
    # Training mode, since the paper counts the deep supervision heads.
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.train()(torch.empty(_BATCH_SIZE, len(metadata.task.channels), *metadata.patch, device="meta"))
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    non_positional_count = sum(size for name, size in sizes.items() if not name.endswith("position"))
    return NetworkProfile(
        parameter_count=sum(sizes.values()),
        multiply_adds=counter.get_total_flops() // (_BATCH_SIZE * _FLOPS_PER_MULTIPLY_ADD),
        params_m=non_positional_count / 2**20,
        flops_g=sum(costs) / _BATCH_SIZE / 2**30,
    )


def _count_thop_flops(layer: nn.Module, output: torch.Tensor) -> int:
    """Count as thop does: attention products are omitted, and a transposed convolution is costed by its output."""
    if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
        return output.numel() * layer.in_channels // layer.groups * math.prod(layer.kernel_size)
    if isinstance(layer, nn.Linear):
        return output.numel() * layer.in_features
    return 4 * output.numel() if isinstance(layer, _NORMS) else 0
