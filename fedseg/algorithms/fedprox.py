"""FedProx (Li et al. 2020): a proximal term keeps each client's weights near the global model."""

from fedseg.algorithms.base import Algorithm, LocalRound
from fedseg.support.settings import NonNegative


class FedProx(Algorithm):
    """The local objective is F_k(w) + mu / 2 |w - x|^2, so mu (w - x) is added to each gradient."""

    name: str = "fedprox"
    mu: NonNegative = 0.01
    """The weight of the proximal term. At 0 this is FedAvg."""

    def adjust_gradients(self, local: LocalRound) -> None:
        for name, gradient in local.gradients().items():
            gradient.add_(local.parameters[name] - local.start[name], alpha=self.mu)
