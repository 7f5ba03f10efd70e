"""FedPer (Arivazhagan et al. 2019): the base layers are aggregated, and the last layers stay local to each client."""

from typing import Annotated
from weakref import WeakKeyDictionary

import torch
from pydantic import Field
from torch import nn

from fedseg.algorithms.base import Algorithm
from fedseg.errors import FedsegError

_LAYER_CACHE: WeakKeyDictionary[nn.Module, list[set[str]]] = WeakKeyDictionary()


class FedPer(Algorithm):
    """The base layers W_B are aggregated by FedAvg. The last K_P layers are the personalization layers W_P."""

    name: str = "fedper"
    layers: Annotated[int, Field(ge=0, strict=True)] | None = None
    """K_P: a number of convolutions or linear layers, each with its normalization. Unset: a fifth of the network's."""
    share_mean: bool = False
    """If true, W_P is also sent, so that the global model has its mean and can be used at unseen sites."""

    def personal(self, network: nn.Module) -> set[str]:
        layers = _list_layers(network)
        personal_count = max(len(layers) // 5, 1) if self.layers is None else self.layers
        base_count = len(layers) - personal_count
        if base_count < 1:
            raise FedsegError(
                f"algorithm.layers must be below the network's {len(layers)} layer(s), got {personal_count}. "
                "Otherwise no layer is aggregated."
            )
        return set().union(*layers[base_count:])

    def private(self, network: nn.Module) -> set[str]:
        return self.personal(network) if self.has_private_layers else set()

    @property
    def has_private_layers(self) -> bool:
        return not self.share_mean and self.layers != 0


def _list_layers(network: nn.Module) -> list[set[str]]:
    """Return the state-dict keys of each layer of `network`, in execution order.

    A layer is a convolution or linear map and the normalization after it. Modules that inference does not call, such
    as deep-supervision heads, belong to no layer.
    """
    if network not in _LAYER_CACHE:
        layers: list[set[str]] = []
        for prefix, module in _trace_modules(network):
            parameters = dict(module.named_parameters(prefix, recurse=False))
            buffers = dict(module.named_buffers(prefix, recurse=False))
            if not layers or any(parameter.ndim > 1 for parameter in parameters.values()):
                layers.append(set())
            layers[-1].update(parameters, buffers)
        state_keys = network.state_dict().keys()
        _LAYER_CACHE[network] = [layer & state_keys for layer in layers if layer & state_keys]
    return _LAYER_CACHE[network]


@torch.no_grad()
def _trace_modules(network: nn.Module) -> list[tuple[str, nn.Module]]:
    """Run `network` on one patch of zeros, and return its (name, module) pairs in the order of their first call."""
    names = {module: name for name, module in network.named_modules()}
    calls: list[nn.Module] = []
    hooks = [module.register_forward_pre_hook(lambda module, _: calls.append(module)) for module in names]
    was_training = network.training
    try:
        shape: tuple[int, ...] = vars(network)["patch_shape"]  # set by `build_network`
        network.eval()(next(network.parameters()).new_zeros((1, *shape)))
    finally:
        network.train(was_training)
        for hook in hooks:
            hook.remove()
    return [(names[module], module) for module in dict.fromkeys(calls)]
