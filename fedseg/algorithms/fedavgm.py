"""FedAvgM (Hsu et al. 2019): FedAvg with server momentum."""

from fedseg.algorithms.base import Algorithm, ServerState
from fedseg.support.settings import BelowOne, Positive
from fedseg.tensors import Tensors


class FedAvgM(Algorithm):
    """v' = beta v + D; x' = x + eta v', or x' = x + eta (D + beta v') with Nesterov momentum."""

    name: str = "fedavgm"
    momentum: BelowOne = 0.5
    """beta. The paper's 0.9 assumes clients without momentum, and diverges when combined with client momentum."""
    learning_rate: Positive = 1.0
    """eta: the server learning rate."""
    nesterov: bool = False

    def step(self, delta: Tensors, state: ServerState) -> Tensors:
        changes = {}
        for name, velocity in state.slot("velocity").items():
            velocity.mul_(self.momentum).add_(delta[name])
            direction = (self.momentum * velocity).add_(delta[name]) if self.nesterov else velocity
            changes[name] = direction if self.nesterov and self.learning_rate == 1 else self.learning_rate * direction
        return changes
