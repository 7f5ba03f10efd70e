"""FedBN (Li et al. 2021): normalization layers stay local to each client."""

from torch import nn

from fedseg.algorithms.base import Algorithm

# LayerNorm is excluded: in a transformer it does not depend on a scanner's intensity distribution.
_NORM_CLASSES = (nn.BatchNorm3d, nn.InstanceNorm3d, nn.GroupNorm)


class FedBN(Algorithm):
    """Each training client keeps local normalization layers. The global model, used at unseen sites, has their mean."""

    name: str = "fedbn"
    share_mean: bool = True
    """If false, the normalization layers are never sent, and the global model's stay untrained."""

    def personal(self, network: nn.Module) -> set[str]:
        norms = [(name, module) for name, module in network.named_modules() if isinstance(module, _NORM_CLASSES)]
        return {f"{name}.{key}" for name, module in norms for key in module.state_dict()}

    def private(self, network: nn.Module) -> set[str]:
        return self.personal(network) if self.has_private_layers else set()

    @property
    def has_private_layers(self) -> bool:
        return not self.share_mean
