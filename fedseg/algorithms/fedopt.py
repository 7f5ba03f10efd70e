"""FedAdam and FedYogi (Reddi et al. 2021): adaptive server optimizers, without bias correction."""

import torch

from fedseg.algorithms.base import Algorithm, ServerState
from fedseg.support.settings import BelowOne, Positive
from fedseg.tensors import Tensors


class FedAdam(Algorithm):
    """m' = beta1 m + (1 - beta1) D; v' = beta2 v + (1 - beta2) D^2; x' = x + eta m' / (sqrt(v') + tau)."""

    name: str = "fedadam"
    learning_rate: Positive = 0.01
    """eta: the server learning rate."""
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.99
    tau: Positive = 1e-3
    """The degree of adaptivity, which is Adam's epsilon."""

    def step(self, delta: Tensors, state: ServerState) -> Tensors:
        first_moments = state.slot("first_moment")
        second_moments = state.slot("second_moment")
        changes = {}
        for name, change in delta.items():
            first_moments[name].lerp_(change, 1 - self.beta1)
            second_moments[name] += (1 - self.beta2) * self.compute_moment_change(second_moments[name], change.square())
            changes[name] = self.learning_rate * first_moments[name] / (second_moments[name].sqrt() + self.tau)
        return changes

    def compute_moment_change(self, second_moment: torch.Tensor, squared_delta: torch.Tensor) -> torch.Tensor:
        """Return (v' - v) / (1 - beta2), where v is `second_moment` and D^2 is `squared_delta`."""
        return squared_delta - second_moment


class FedYogi(FedAdam):
    """FedAdam with v' = v - (1 - beta2) D^2 sign(v - D^2)."""

    name: str = "fedyogi"

    def compute_moment_change(self, second_moment: torch.Tensor, squared_delta: torch.Tensor) -> torch.Tensor:
        return squared_delta * torch.sign(squared_delta - second_moment)
